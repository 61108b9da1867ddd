"""Matmuls on CUTLASS's Hopper kernels: what TMA can read, the tiles, and the source to build."""
