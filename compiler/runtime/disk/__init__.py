"""Keeps traces and plans in the kernel cache's folder, so that a later process starts warm.

| module | has |
| --- | --- |
| `keys` | hashes of what an entry depends on |
| `entries` | the files, and the lists of alternatives that share a key |
| `plans` | the variants of one plan |
| `pickling` | how an entry becomes bytes |
"""
