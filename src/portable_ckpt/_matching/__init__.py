"""Comparing two sets of named shapes, and saying what differs. Pure: knows no file and no tensor."""
