"""The schedulers. Each turns a segment that it accepts, and parameters, into a launch program."""
