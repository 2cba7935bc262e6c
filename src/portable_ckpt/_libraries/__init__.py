"""All that we know of other libraries' objects. A library is imported only if the target is one of its objects."""
