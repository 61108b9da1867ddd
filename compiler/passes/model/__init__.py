"""The passes over a whole model, which end with a fusion for each of its distinct regions."""
