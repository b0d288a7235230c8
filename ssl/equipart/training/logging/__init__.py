"""What a run measures and says, and where that goes."""
