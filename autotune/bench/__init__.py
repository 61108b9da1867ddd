"""`autotune bench`: fusetune beside its peers and the hardware's limit."""
