"""From a file or an array of any depth to 8-bit pixels."""
