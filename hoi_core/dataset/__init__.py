"""The training set: how pairs are drawn, and how they are stored."""
