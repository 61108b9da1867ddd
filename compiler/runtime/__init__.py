"""Builds, caches and launches kernels, on the caller's own arrays."""
