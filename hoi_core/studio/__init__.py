"""Rendered clips of a presenter holding a product, for which the right answer to a swap is known."""
