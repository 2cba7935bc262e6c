"""Working out and wording the fix for a mismatch. A load that fits does not import this package."""
