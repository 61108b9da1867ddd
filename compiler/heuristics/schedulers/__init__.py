"""The schedulers. Each turns the segments that it accepts into launches, for some parameters."""
