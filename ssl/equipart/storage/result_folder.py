"""A folder of results, in which a command replaces only what it wrote itself and nobody has changed since.

`.equipart/manifest.json` has the checksum of each file that we wrote. It is written before the file, and also keeps
the checksum of the version that is being replaced, so that a kill in between does not make our own file look foreign.

A set of files is written to a staging folder, and a marker there makes it final. Then all old files go before the
first new one comes, so the two sets are never seen together. After a kill, the next command finishes the move.
"""

import fcntl
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from equipart.storage import migrate
from equipart.storage.files import (
    atomic,
    checksum,
    keep_aside,
    lock_folder,
    sync_file,
    sync_folder,
    write_json,
    writing_to,
)
from equipart.storage.records import ENCODER_FILE, FORMAT_VERSION, MODEL_FILE, SUMMARY_FILE, UnusableRecord, read_record

PRIVATE_FOLDER = ".equipart"
_MANIFEST_FILE = "manifest.json"
_MARKER = ".complete"
_RESULTS = "results"  # the label of the set that a run or `cluster` writes
_RUN_RESULTS = ("clusters.csv", "skipped.csv", "duplicates.csv", MODEL_FILE, ENCODER_FILE)
_OPTIONAL_RUN_RESULTS = ("report.html", "outliers.csv")


class ResultFolder:
    """The folder at `path`, which need not exist yet. Reading it writes nothing, unless a move was cut short.

    Whatever is in the way of a new file, and is not our own, is kept beside it as `NAME.kept-1.EXT`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._private = path / PRIVATE_FOLDER

    @contextmanager
    def lock(self) -> Iterator[Self]:
        """Keep other jobs out, or raise an `InputError` if one is alive there."""
        self.path.mkdir(parents=True, exist_ok=True)
        with lock_folder(self.path):
            self.finish_move()
            yield self

    def is_own(self, name: str) -> bool:
        """Whether the file is there, just as we wrote it."""
        ours = self._checksums().get(name)
        return ours is not None and (self.path / name).is_file() and checksum(self.path / name) in ours

    def has_written(self, name: str) -> bool:
        """Whether we ever wrote the file. It may have been changed or deleted since."""
        return name in self._checksums()

    def lost_results(self) -> list[str]:
        """Of a finished run, the files that are missing or empty."""
        expected = [self.path / name for name in (*_RUN_RESULTS, *filter(self.has_written, _OPTIONAL_RUN_RESULTS))]
        return [path.name for path in expected if not path.is_file() or path.stat().st_size == 0]

    @contextmanager
    def write(self, name: str) -> Iterator[Path]:
        """Yield a temporary path, which becomes the file `name` if the block succeeds."""
        self.path.mkdir(parents=True, exist_ok=True)
        with atomic(self.path / name) as partial:
            yield partial
            with self._exclusively():
                self._record({name: partial})
                self._keep_unless_own(name)

    def write_text(self, name: str, text: str) -> None:
        with self.write(name) as partial:
            partial.write_text(text, encoding="utf-8")

    def write_json(self, name: str, content: Any) -> None:
        self.write_text(name, json.dumps(content, indent=2) + "\n")

    @contextmanager
    def write_set(self, label: str = _RESULTS) -> Iterator[Path]:
        """Yield an empty folder. If the block succeeds, its files replace their namesakes, all or none.

        Commands that may write into one folder at the same time must differ in their `label`.
        """
        staging = self._staging(label)
        with self._exclusively():
            self._move_into_place(staging)
            shutil.rmtree(staging, ignore_errors=True)
        try:
            with writing_to(self.path):
                staging.mkdir()
                yield staging
                files = {path.name: path for path in staging.iterdir()}
                for path in files.values():
                    sync_file(path)
                sync_folder(staging)
                with self._exclusively():
                    self._record(files)
                    (staging / _MARKER).touch()
                    sync_folder(staging)
                    self._move_into_place(staging)
        finally:
            if not (staging / _MARKER).exists():
                shutil.rmtree(staging, ignore_errors=True)

    def keep_copy(self, name: str, files: Iterable[Path]) -> None:
        """Copy some of this folder's `files`, all or none, into the subfolder `name`, which is a result folder too."""
        staging = self._staging("copy")
        shutil.rmtree(staging, ignore_errors=True)
        try:
            with writing_to(self.path / name):
                for path in filter(Path.is_file, {*files, self._private / _MANIFEST_FILE}):
                    _copy_file(path, staging / path.relative_to(self.path))
            self._keep_unless_own(name)
            staging.rename(self.path / name)
            sync_folder(self.path)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def finish_move(self) -> None:
        """Call it before reading results. It waits for a move that is under way, or ends one that was cut short."""
        for staging in (self.path / migrate.FORMAT_1_STAGING, self._staging(_RESULTS)):
            if (staging / _MARKER).exists():
                with self._exclusively():
                    self._move_into_place(staging)

    def _staging(self, label: str) -> Path:
        return self._private / f"staging-{label}"

    def _move_into_place(self, staging: Path) -> None:
        """Nothing, unless the staged files are final. The summary goes first and comes last, as it vouches for all."""
        if not (staging / _MARKER).exists():
            return
        names = [path.name for path in staging.iterdir() if path.name != _MARKER]
        names.sort(key=lambda name: (name == SUMMARY_FILE, name))
        for name in reversed(names):
            self._keep_unless_own(name)
            (self.path / name).unlink(missing_ok=True)
        sync_folder(self.path)
        for name in names:
            (staging / name).replace(self.path / name)
        sync_folder(self.path)
        shutil.rmtree(staging)

    def _keep_unless_own(self, name: str) -> None:
        path = self.path / name
        if (path.exists() or path.is_symlink()) and not self.is_own(name):
            keep_aside(path)

    def _record(self, new_files: Mapping[str, Path]) -> None:
        """Note in the manifest that these files are about to take these names."""
        checksums = self._checksums()
        for name in new_files.keys() - checksums.keys():
            checksums = migrate.infer_checksums(self.path, name) | checksums
        for name, path in new_files.items():
            current = checksum(self.path / name) if (self.path / name).is_file() else None
            is_ours = current in checksums.get(name, [])
            checksums[name] = [checksum(path), current] if current and is_ours else [checksum(path)]
        write_json(self._private / _MANIFEST_FILE, {"version": FORMAT_VERSION, "checksums": checksums})

    def _checksums(self) -> dict[str, list[str]]:
        """By a file's name, those of the versions that we wrote. Without them, a file of ours is at worst kept."""
        with suppress(UnusableRecord, NotADirectoryError):
            checksums = read_record(self._private / _MANIFEST_FILE).get("checksums")
            if isinstance(checksums, dict):
                return checksums
        return migrate.read_format_1_checksums(self.path)

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        """A short lock on the manifest and on moves. A sweep, `eval` and `predict` write beside a live job."""
        self._private.mkdir(parents=True, exist_ok=True)
        with (self._private / ".lock").open("a") as file:
            with suppress(OSError):  # a file system without locks
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                with suppress(OSError):  # Closing is not enough, since a worker may have been forked meanwhile.
                    fcntl.flock(file, fcntl.LOCK_UN)


def _copy_file(path: Path, copy: Path) -> None:
    """Tensor files are large, and only ever replaced whole, so a hard link serves where the file system has them."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        with suppress(OSError):
            copy.hardlink_to(path.resolve())
    if not copy.exists():
        shutil.copyfile(path, copy)
        sync_file(copy)
    sync_folder(copy.parent)
