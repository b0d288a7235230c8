"""Tables: lists of images, metadata files and embeddings."""
