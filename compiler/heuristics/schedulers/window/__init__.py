"""The schedulers for windows, whose threads each take a tile and load its patch only once."""
