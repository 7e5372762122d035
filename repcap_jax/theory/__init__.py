"""Laws, fits, capacity and proven bounds, in NumPy and SciPy."""
