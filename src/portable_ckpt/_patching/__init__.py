"""`patched`: our guarantees for code that calls torch's own functions."""
