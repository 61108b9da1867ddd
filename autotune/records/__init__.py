"""A results folder: its tables, its trials, and how they move between machines."""
