"""Exporting networks in forms that need no equipart."""
