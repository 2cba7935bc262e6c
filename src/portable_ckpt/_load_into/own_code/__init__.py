"""A module's own loading code: trying it on a copy, running it, and undoing it."""
