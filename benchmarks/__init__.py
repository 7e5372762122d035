"""Speed and memory beside the peers. Run from the checkout: python -m benchmarks.NAME."""
