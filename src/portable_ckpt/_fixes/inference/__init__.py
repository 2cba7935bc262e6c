"""Working out the rules that would make a file fit, from names and shapes. They are only ever printed."""
