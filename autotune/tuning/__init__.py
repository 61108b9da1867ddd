"""`autotune run`: the search for each problem's parameters, on every device at once."""
