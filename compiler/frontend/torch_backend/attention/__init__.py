"""Brings each attention in a model to the compiler as one region, forward and backward.

| module | job |
| --- | --- |
| `sdpa.py`, `flex.py`, `layers.py` | open PyTorch's own ops for attention |
| `spelling.py` | has the plain ops that those become, as a program might write them |
| `cones.py`, `neighbours.py` | find the calls of each attention in a graph of ATen ops |
| `conditions.py`, `gradients.py` | make its backward pass compute the probabilities again |
| `groups.py` | marks those calls as a group, and brings them together |
| `ops.py`, `sizes.py` | have the ops that these add, and helpers for symbolic sizes |

None of this decides what fuses, and each step is right whatever does. passes/attention/ then finds
the attention in each region, as it does in any fusion.
"""
