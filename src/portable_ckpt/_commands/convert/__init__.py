"""`convert`: any format in, a portable file out, a piece of a tensor at a time."""
