"""Training pairs, their storage, and the loop that learns from them."""
