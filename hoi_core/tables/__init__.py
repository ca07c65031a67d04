"""Tables of videos, products and pairs: their rows, file formats and listings."""
