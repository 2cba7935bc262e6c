"""Telling whether a loaded model computes what the saved one did: by its settings, and by its outputs on an example."""
