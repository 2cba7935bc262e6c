"""What every other package uses: the tree, errors, limits, and torch's private names."""
