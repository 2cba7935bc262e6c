"""Pickles: reading one without running it, and writing one with the same bytes every time."""
