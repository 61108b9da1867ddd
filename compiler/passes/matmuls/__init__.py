"""Rewrites that join matmuls, or move work past them. Each is kept only if it is estimated to gain.

| module | rewrites | to |
| --- | --- | --- |
| `added.py` | `a @ b + c @ d` | `join(a, c) @ join(b, d)` |
| `shared.py` | `x @ a`, `x @ b` | the pieces of `x @ join(a, b)` |
| `scaled.py` | `(x * scale) @ w` | `(x @ w) * scale` |
| `halves.py` | `x @ cat(low, high)` | the same with K interleaved, or a matmul for each half |
| `reordered.py` | `x @ w[:, positions]` | a gather within each word, if the positions stay in one |
"""

from compiler.passes.matmuls import added, halves, reordered, scaled, shared

MATMUL_REWRITES = tuple(each.rewrites for each in (reordered, added, shared, scaled, halves))
