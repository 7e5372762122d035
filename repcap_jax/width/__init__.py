"""Choosing d_model, and the definitions of Câmara, "π-Constrained Dimensionality"."""
