"""`wrap` and `unwrap`: running one model on any devices."""
