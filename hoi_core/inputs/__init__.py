"""Tracks and cut-outs: made once for each video and product, and cached for every render."""
