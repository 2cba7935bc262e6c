"""`load_into`: planning a load in full, then carrying it out."""
