"""Whole-graph passes: from a symbolic fusion to concrete segments."""
