"""Studies, one absl script each. Run them from the checkout: python -m experiments.NAME."""
