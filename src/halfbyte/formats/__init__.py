"""Model files: reading them, finding them on disk and fetching them."""
