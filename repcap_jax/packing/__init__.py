"""Ways to place k lines in R^d, and sweeps of them."""
