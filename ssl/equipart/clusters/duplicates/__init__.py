"""Near-duplicates: nearest neighbours are the candidates, and pixels decide. All ranks share the work."""
