"""Rows become tables and figures."""
