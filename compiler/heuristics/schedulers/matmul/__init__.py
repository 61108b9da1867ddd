"""The kernels that the `matmul` scheduler chooses among, and their costs."""
