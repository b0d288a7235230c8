"""From a file to 8-bit pixels."""
