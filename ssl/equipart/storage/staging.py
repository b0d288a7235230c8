"""Replacing a set of files, so that old and new ones are never seen together.

The new files are written to a staging folder, and then a marker there makes them final. All old files go before the
first new one comes; the summary goes first and comes last. After a kill, the next command completes the move.
"""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from equipart.errors import InputError
from equipart.storage.files import lock_folder, sync_folder, write_text, writing_to
from equipart.storage.ownership import claim, keep_unless_own
from equipart.storage.records import SUMMARY_FILE

STAGING_FOLDER = ".staging"
_MARKER = ".complete"
_MAX_WAIT_SECONDS = 60


@contextmanager
def staged(folder: Path, name: str = STAGING_FOLDER) -> Iterator[Path]:
    """Yield the empty folder `folder/name`. If the block succeeds, its files replace their namesakes in `folder`."""
    staging = folder / name
    complete_move(folder, name)
    shutil.rmtree(staging, ignore_errors=True)
    try:
        with writing_to(folder):
            staging.mkdir(parents=True)
            yield staging
            for path in _staged_files(staging):
                claim(folder / path.name, path)
            write_text(staging / _MARKER, "")
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    complete_move(folder, name)


def complete_move(folder: Path, name: str = STAGING_FOLDER) -> None:
    """Move the staged files into place, if they are final. The caller holds the folder's lock."""
    staging = folder / name
    if not (staging / _MARKER).exists():
        return
    files = _staged_files(staging)
    for path in reversed(files):
        keep_unless_own(folder / path.name)
        (folder / path.name).unlink(missing_ok=True)
    sync_folder(folder)
    for path in files:
        path.replace(folder / path.name)
    sync_folder(folder)
    shutil.rmtree(staging)


def settle(folder: Path) -> None:
    """Before reading results: complete a move that was cut short, or wait for the process that is at it."""
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    while (folder / STAGING_FOLDER / _MARKER).exists():
        if time.monotonic() > deadline:
            raise InputError(f"another job is replacing the results in {folder}; try again when it has ended")
        with suppress(InputError), lock_folder(folder):
            complete_move(folder)
            return
        time.sleep(0.1)


def check_staging_is_ours(folder: Path, names: tuple[str, ...]) -> None:
    """Refuse a staging folder other than what a killed job, which wrote the files `names`, would have left."""
    staging = folder / STAGING_FOLDER
    if not staging.exists():
        return
    if staging.is_dir():
        had_job = (folder / ".lock").exists()
        known = {*names, _MARKER}
        known |= {f".{name}.partial" for name in known}
        # safetensors writes through a file named .tmpXXXXXX.
        if all(had_job and (path.name in known or path.name.startswith(".tmp")) for path in staging.iterdir()):
            return
    raise InputError(f"{staging} is not from equipart and would be lost; move it, or use another folder")


def _staged_files(staging: Path) -> list[Path]:
    """The summary comes last."""
    files = [path for path in staging.iterdir() if path.name != _MARKER]
    return sorted(files, key=lambda path: (path.name == SUMMARY_FILE, path.name))
