"""The Ray cluster: connecting to it, what its nodes have and see, and sizing actor pools."""
