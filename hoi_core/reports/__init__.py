"""HTML pages, thumbnails and side-by-side videos for people to review."""
