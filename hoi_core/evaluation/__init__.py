"""Scores a renderer, or any method's videos, on a set of clips."""
