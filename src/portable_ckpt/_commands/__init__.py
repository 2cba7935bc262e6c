"""What builds on loading and saving: `diff`, `inspect`, `convert` and `verify`."""
