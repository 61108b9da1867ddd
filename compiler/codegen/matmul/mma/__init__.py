"""Generates a tensor-core kernel for a matmul, with its prologues and its epilogue."""
