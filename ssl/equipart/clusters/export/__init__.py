"""Exporting results in forms that need no equipart."""
