"""Self-supervised clustering of images, on any number of ranks."""
