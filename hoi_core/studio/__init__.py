"""Rendered clips of a hand holding a product, for which the right answer to a swap is known."""
