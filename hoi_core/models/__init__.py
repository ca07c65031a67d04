"""The model families, their conditioning, and flow matching."""
