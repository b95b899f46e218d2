"""Model files: naming, finding, fetching and converting them."""
