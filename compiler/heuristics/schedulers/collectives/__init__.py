"""The schedulers for scans, selections and tabulations, which go over rows as reductions do."""
