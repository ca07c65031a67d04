"""Reading and writing users' videos, photos, sound and masks."""
