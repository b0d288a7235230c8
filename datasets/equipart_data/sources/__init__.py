"""Finding images and their labels: in folders, path lists, arrays and the standard data sets."""
