"""Turns a scheduled fusion into CUDA C++."""
