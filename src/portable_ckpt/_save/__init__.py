"""`save` and `save_async`: capture, rewrite, lay out, publish."""
