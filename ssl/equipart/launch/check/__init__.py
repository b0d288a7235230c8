"""`equipart check`: verifies that all ranks connect and that every collective is correct."""
