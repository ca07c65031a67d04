"""The two DiTs, their codecs and their conditioning."""
