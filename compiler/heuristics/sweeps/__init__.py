"""What the `reduction` and `normalization` schedulers share: kernels that sweep over rows."""
