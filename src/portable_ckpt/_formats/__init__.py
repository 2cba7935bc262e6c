"""Files as trees, and back: one module a format, around one restricted unpickler. Knows no model."""
