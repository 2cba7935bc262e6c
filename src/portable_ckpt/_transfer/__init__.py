"""Moving tensors to and from bytes, on any device. Knows no format."""
