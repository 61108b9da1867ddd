"""`autotune report`: one HTML page from a results folder."""
