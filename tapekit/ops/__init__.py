"""The mathematics of each operation, on plain arrays. Nothing here knows of a tape."""
