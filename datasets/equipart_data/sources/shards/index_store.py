"""Keeps the shards' listings, and each source's index, in a folder of the user's. Any file there may be deleted."""

import hashlib
import json
import os
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
import safetensors.torch
from safetensors import SafetensorError

from equipart_data.sources.shards.listing import Listing

FORMAT_VERSION = 2
FOLDER_VARIABLE = "EQUIPART_INDEX_DIR"


def key_of(*values: object) -> str:
    return hashlib.sha256(json.dumps([FORMAT_VERSION, *values]).encode()).hexdigest()[:24]


class IndexStore:
    """The files for the shards below one folder. A `subject` has one file, which a new `version` replaces.

    With `fresh`, it finds only what it has saved itself.

    Attributes:
        problem: why something could not be stored, or None.
    """

    def __init__(self, source_folder: str, *, fresh: bool = False) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        root = Path(os.environ.get(FOLDER_VARIABLE) or cache / "equipart/index").expanduser()
        self.folder = root / key_of(source_folder)
        self.problem: str | None = None
        self._fresh = fresh
        self._saved: Path | None = None

    def load_listing(self, subject: str, version: str) -> Listing | None:
        with suppress(OSError, EOFError, ValueError, zlib.error):
            stored_version, _, content = (self.folder / "shards" / subject).read_bytes().partition(b"\n")
            if stored_version == version.encode() and not self._fresh:
                return Listing.from_bytes(content)
        return None

    def save_listing(self, subject: str, version: str, content: bytes) -> None:
        stored = version.encode() + b"\n" + content
        self._write(self.folder / "shards", lambda path: path.write_bytes(stored), lambda _: subject)

    def load_index(self, subject: str, version: str) -> dict[str, np.ndarray] | None:
        """The arrays are memory-mapped, so the ranks of a node share them."""
        for path in self.folder.glob(f"{subject}.{version}.*"):
            if self._fresh and path != self._saved:
                continue
            with suppress(OSError, SafetensorError):
                if path.name == _index_name(subject, version, path):
                    return {name: tensor.numpy() for name, tensor in safetensors.torch.load_file(path).items()}
                path.unlink()
        return None

    def save_index(self, subject: str, version: str, arrays: dict[str, np.ndarray]) -> None:
        write = partial(safetensors.numpy.save_file, arrays)
        self._saved = self._write(self.folder, write, partial(_index_name, subject, version))
        for path in self.folder.glob(f"{subject}.*"):
            if path != self._saved:
                with suppress(OSError):
                    path.unlink()

    def _write(self, folder: Path, write: Callable[[Path], object], name: Callable[[Path], str]) -> Path | None:
        """Writes aside and renames. Checksums make up for the lack of a flush."""
        partial_file = folder / f"partial-{uuid.uuid4().hex}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            write(partial_file)
            target = folder / name(partial_file)
            # An index with this name has the same bytes, and another node may have mapped it.
            if not (target.suffix == ".safetensors" and target.exists()):
                partial_file.replace(target)
        except (OSError, SafetensorError) as error:
            reason = getattr(error, "strerror", None) or error
            self.problem = f"the index cannot be kept in {self.folder.parent} ({reason}); set {FOLDER_VARIABLE}"
            return None
        else:
            return target
        finally:
            with suppress(OSError):
                partial_file.unlink()


def _index_name(subject: str, version: str, path: Path) -> str:
    """It ends in the file's checksum. The file is read rather than mapped, to keep it out of this process's memory."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**22):
            checksum = zlib.crc32(chunk, checksum)
    return f"{subject}.{version}.{checksum:08x}.safetensors"
