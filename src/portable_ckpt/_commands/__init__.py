"""What builds on loading and saving: `diff`, `inspect`, and the command line's `convert` and `verify`."""
