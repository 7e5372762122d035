"""Pure JAX on arrays: the tile walk over the Gram matrix and the reductions plugged into it."""
