"""Statistics, neighbours and analogies of one matrix."""
