"""Turns records into models that predict parameters, and says how well those do."""
