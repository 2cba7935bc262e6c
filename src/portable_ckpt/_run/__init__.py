"""`Run`: the checkpoints of one training run."""
