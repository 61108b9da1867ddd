"""Compiles kernels with NVRTC, ptxas or a C++ compiler, and caches the binaries on disk."""
