"""The fork server imports this once, which saves each forked process several seconds."""

import os

from equipart.common.allocator import lasting_imports

with lasting_imports():  # A full collection in a forked process would walk, and so copy, all that it has inherited.
    import cloudpickle  # noqa: F401
    import PIL.Image
    import pytest  # noqa: F401
    import typer

    import equipart.cli.hydra_main
    import equipart.launch.sweep.start
    from equipart.training.config.overrides import as_typed

    # These load more on their first call.
    PIL.Image.init()
    typer.main.get_command(equipart.cli.app)
    as_typed(["data=digits"])

os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].partition(os.pathsep)[2]  # It led to this file.
