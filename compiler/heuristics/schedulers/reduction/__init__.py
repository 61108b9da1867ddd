"""The `reduction` and `normalization` schedulers, whose kernels make passes over rows."""
