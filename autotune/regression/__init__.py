"""Regression tracking on pytest-benchmark. Only `calls` imports the compiler."""
