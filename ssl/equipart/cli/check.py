from equipart.cli.launch import check  # noqa: F401 MOVED
