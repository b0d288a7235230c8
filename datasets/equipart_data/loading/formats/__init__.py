"""Opening image files, by format."""
