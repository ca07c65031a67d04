"""Measurements of a result."""
