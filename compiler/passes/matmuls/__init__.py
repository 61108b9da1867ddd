"""Rewrites that join matmuls, or move work past them. Each is kept only if it is estimated to gain.

| module | rewrites | to |
| --- | --- | --- |
| `added.py` | `a @ b + c @ d` | `join(a, c) @ join(b, d)` |
| `shared.py` | `x @ a`, `x @ b` | the pieces of `x @ join(a, b)` |
| `scaled.py` | `(x * scale) @ w` | `(x @ w) * scale` |
| `halves.py` | `x @ cat(low, high)` | the same with K interleaved, or a matmul for each half |
"""

from compiler.passes.matmuls import added, halves, scaled, shared

MATMUL_REWRITES = added.rewrites, shared.rewrites, scaled.rewrites, halves.rewrites
