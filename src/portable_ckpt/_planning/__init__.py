"""Where files, keys and live objects meet: planning a load in full, then carrying it out."""
