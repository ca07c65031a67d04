"""Geometry: where the product goes, what is regenerated, and what the model sees."""
