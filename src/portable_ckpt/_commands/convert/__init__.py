"""`convert`, for the command line: any format in, a portable file out, a piece of a tensor at a time."""
