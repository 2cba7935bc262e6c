"""`diff`: comparing any two of module, mapping and file."""
