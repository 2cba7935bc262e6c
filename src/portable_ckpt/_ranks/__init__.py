"""Process groups: sending objects between ranks, and making all ranks fail if one does."""
