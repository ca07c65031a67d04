"""The `hoi` command and the built-in recipes."""
