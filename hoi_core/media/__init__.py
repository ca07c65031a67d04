"""Users' files in and out: videos, photos, masks and tables."""
