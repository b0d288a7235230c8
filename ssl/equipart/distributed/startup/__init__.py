"""How ranks find each other and their devices."""
