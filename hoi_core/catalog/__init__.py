"""Every video with every product: what is to be done, what it will cost, and what has been."""
