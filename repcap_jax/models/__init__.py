"""One small transformer, driven by config.json, and the states of its layers."""

MASK = "[MASK]"  # stands for the mask token of whichever model reads the text
