"""What both matmul kernels need to know of a matmul: its operands, and what follows it."""
