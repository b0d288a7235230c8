"""Batch norm over all ranks."""
