"""What the `reduction` and `normalization` schedulers share: kernels that pass over rows."""
