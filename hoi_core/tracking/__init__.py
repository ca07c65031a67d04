"""Where the held object and the fingers are, and what the product's outline is."""
