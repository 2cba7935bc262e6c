"""`inspect`: describing a file from its index."""
