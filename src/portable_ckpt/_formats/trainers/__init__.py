"""The folders that other libraries and trainers write."""
