"""The schedulers that users know as `convolution`. Each runs one, with the work after it.

| `kernel` | module | is |
| --- | --- | --- |
| `cutlass` | `cutlass.py` | an implicit GEMM under a matmul's epilogue, on Hopper |
| `library` | `library.py` | the array library's convolution, and then a pointwise kernel |

A 16-bit convolution with one tap is a plain matmul, and goes to the `matmul` schedulers instead.
"""
