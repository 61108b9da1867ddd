"""The schedulers that users know as `matmul`. Each runs one matmul with the work around it.

| `kernel` | module | is |
| --- | --- | --- |
| `cutlass` | `cutlass.py` | a CUTLASS mainloop with our epilogue, on Hopper |
| `library` | `library.py` | the vendor library, between pointwise kernels |
| `mma` | `mma.py` | a generated tensor-core kernel |
| `reduction` | `matvec.py` | a generated reduction, for a few rows |

`support.py` says which of them can run a segment, and `policy.py` which is likely to be fastest.
Each has parameters of its own, so that one kernel's records and tuned files stay valid when
another is added or changed.
"""
