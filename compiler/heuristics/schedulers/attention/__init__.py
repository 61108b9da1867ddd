"""The scheduler that users know as `attention`."""
