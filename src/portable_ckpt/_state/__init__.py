"""Live objects: taking their state, putting it back, and running them on devices. Knows no file."""
