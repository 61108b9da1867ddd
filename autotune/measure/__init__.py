"""Runs kernels on made-up data: checks what they compute, then times them."""
