"""What both matmul kernels need to know of a product: its operands, and what follows it."""
