"""Generates a tensor-core kernel for a product, with its prologues and its epilogue."""
