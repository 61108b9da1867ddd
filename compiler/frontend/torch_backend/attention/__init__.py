"""Brings each attention in a model to the compiler as one region, forward and backward.

| module | job |
| --- | --- |
| `sdpa.py`, `flex.py` | spell out `scaled_dot_product_attention` and `flex_attention`, as a program might |
| `cones.py`, `neighbours.py` | find the calls of each attention in a graph of ATen ops |
| `gradients.py` | makes its backward pass compute the probabilities again |
| `groups.py` | marks those calls as a group, and brings them together |
| `ops.py` | has the ops that these add |

None of this decides what fuses, and each step is right whatever does. passes/attention/ then finds
the attention in each region, as it does in any fusion.
"""
