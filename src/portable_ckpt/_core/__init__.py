"""What every other package uses: the tree, errors, limits, devices, and torch's private names."""
