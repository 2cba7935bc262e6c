"""A module's own loading code: rehearsing it on a copy, running it, and undoing it."""
