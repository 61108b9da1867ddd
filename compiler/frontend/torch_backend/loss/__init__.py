"""A linear and its cross-entropy, computed a chunk of rows at a time so that few logits are kept.

| module | has |
| --- | --- |
| `pattern.py` | finds the two in Dynamo's graph, with what may lie between them |
| `chunks.py` | the loop over the chunks, which takes the gradients in the forward pass |
| `chunk.py` | the op for one chunk |
"""
