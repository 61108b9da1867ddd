"""The schedulers for the kernels that passes/scatters makes of a scatter."""
