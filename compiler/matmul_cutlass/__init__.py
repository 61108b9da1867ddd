"""Matmuls on CUTLASS's Hopper kernels: operand layouts, tiles, and the source to build."""
