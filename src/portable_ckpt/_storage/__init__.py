"""Moving bytes: sources, atomic files, checksums, and parallel reads and writes. Knows no format."""
