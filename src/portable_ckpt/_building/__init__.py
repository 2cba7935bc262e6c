"""Turning the tree of an open checkpoint into real objects."""
