from equipart.cli.launch import status, sweep  # noqa: F401 MOVED
