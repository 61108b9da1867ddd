"""Generates attention's kernels from fixed templates, and closures that are written from its body.

| step | module | its templates |
| --- | --- | --- |
| divide the op among kernels, each a chain of matmuls | `chains.py` | |
| size a block's tiles, its shared memory and its registers | `tiling.py` | `tiles.cuh` |
| find the mask, and bound it over a tile | `masks.py`, `survey.py` | `intervals.cuh` |
| choose the work, and load the live tiles | `sources.py` | `loading.cuh`, `barriers.cuh` |
| multiply | `wgmma.py` | `warp_matmuls.cuh`, `warpgroup_matmuls.cuh` |
| turn scores into weights | `share.py`, `weights.py`, `values.py` | `mainloop.cuh`, `softmax.cuh` |
| store the results | `results.py` | |
| put those together | `kernel.py` | |
"""
