"""The schedulers, their parameters, and the choice among them."""
