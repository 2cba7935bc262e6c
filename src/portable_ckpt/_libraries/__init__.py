"""All that we know of other libraries' objects. Nothing here imports those libraries."""
