"""What there is to tune: built-in suites, CSVs of matmuls, and users' scripts."""
