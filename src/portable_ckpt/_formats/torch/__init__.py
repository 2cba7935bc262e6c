"""The formats that torch itself writes, and plain pickles."""
