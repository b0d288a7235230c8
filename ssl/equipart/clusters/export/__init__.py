"""`equipart export`: results in forms that need no equipart."""
