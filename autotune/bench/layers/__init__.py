"""`autotune bench layers`: the GPU's time for modules that we have not seen, beside Inductor's."""
