"""Working out a whole load without changing anything: one job for each object of the target."""
