"""The one container for stored tensors: safetensors, with a JSON header, a format version and a checksum."""

import json
import os
import weakref
import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from equipart.errors import InputError
from equipart.storage import migrate
from equipart.storage.files import share_like_folder
from equipart.storage.records import FORMAT_VERSION
from equipart.storage.unread_tensor import UnreadTensor
from equipart_data.manifest import Manifest

_MANIFEST_KIND = "image record"


class DamagedFile(InputError):
    """The file is cut short or its bytes have changed."""


def save_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Each entry of `header` becomes a JSON string in the metadata. Call it inside `atomic` or a `ResultFolder`."""
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    metadata = {key: json.dumps(value) for key, value in header.items()}
    metadata |= {"format": "pt", "kind": kind, "version": str(FORMAT_VERSION)}
    metadata["checksum"] = _checksum(stored, metadata)
    save_file(stored, path, metadata)
    share_like_folder(path)


def load_tensors(path: Path, kind: str, *, lazily: bool = False) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors, on the CPU, and the header. Runs no code from the file.

    With `lazily`, the whole file is checked all the same, but only its single numbers stay in memory. The rest are
    `UnreadTensor`s.
    """
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            wrap = _Reader(path).leave_unread if lazily else lambda _, tensor: tensor
            tensors = {name: wrap(name, file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except SafetensorError as error:
        raise DamagedFile(f"{path} is damaged: {error}") from error
    version = metadata.get("version", "")
    if version.isdigit() and int(version) > FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}, from a newer equipart; upgrade to read it")
    if metadata.pop("checksum", None) != _checksum(tensors, metadata):
        raise DamagedFile(f"{path} is damaged, or was not written by equipart: its checksum does not match")
    if metadata["kind"] != kind:
        raise InputError(f"{path} is of the kind '{metadata['kind']}', not '{kind}'")
    header = _parse_header(metadata)
    if header["version"] == 1:
        migrate.upgrade_tensors(path, kind, tensors, header)
    return tensors, header


def save_manifest(path: Path, manifest: Manifest) -> None:
    tensors = {name: torch.from_numpy(array) for name, array in manifest.to_arrays().items()}
    save_tensors(path, _MANIFEST_KIND, tensors, {})


def load_manifest(path: Path) -> Manifest:
    tensors, _ = load_tensors(path, _MANIFEST_KIND)
    return Manifest.from_arrays({name: tensor.numpy() for name, tensor in tensors.items()})


def read_header(path: Path) -> dict[str, Any]:
    """The header alone, without the check of `load_tensors`. Empty if it cannot be read."""
    try:
        return _parse_header(_read_metadata(path) or {})
    except ValueError:
        return {}


def stored_kind(path: Path) -> str | None:
    """The `kind` that a file was saved with, or None if it is not from `save_tensors`."""
    return (_read_metadata(path) or {}).get("kind")


def is_safetensors(path: Path) -> bool:
    return _read_metadata(path) is not None


def is_others_file(path: Path) -> bool:
    """Whether it exists, and is neither from `save_tensors` nor what is left of such a file."""
    metadata = _read_metadata(path)
    if metadata is None:
        return path.is_file() and path.suffix != ".safetensors"
    return metadata.keys().isdisjoint({"kind", "checksum"})


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors whose names start with `prefix`, named without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


class _Reader:
    """Reads pieces of a safetensors file. The library maps it, and every page that is touched would stay resident."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file = os.open(path, os.O_RDONLY)  # It stays open, since a live run may delete it.
        weakref.finalize(self, os.close, self._file)
        length = int.from_bytes(os.pread(self._file, 8, 0), "little")
        self._entries = json.loads(os.pread(self._file, length, 8))
        self._first_byte = 8 + length
        self._checksums: dict[int, int] = {}  # by offset, from when the file was checked

    def leave_unread(self, name: str, mapped: Tensor) -> Tensor:
        offset = self._first_byte + self._entries[name]["data_offsets"][0]
        tensor = UnreadTensor(mapped.shape, mapped.dtype, partial(self._read, offset))
        return tensor if tensor.numel() > 1 else tensor.contiguous()  # An optimiser keeps its step counts as given.

    def _read(self, offset: int, start: int, piece: Tensor) -> None:
        offset += start * piece.itemsize
        count = os.preadv(self._file, [_bytes(piece)], offset)
        checksum = zlib.crc32(_bytes(piece))
        if count < piece.nbytes or self._checksums.setdefault(offset, checksum) != checksum:
            raise DamagedFile(f"{self._path} changed while it was read")


def _read_metadata(path: Path) -> dict[str, str] | None:
    """None unless `path` opens as safetensors."""
    with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
        return file.metadata() or {}
    return None


def _parse_header(metadata: Mapping[str, str]) -> dict[str, Any]:
    header = {key: json.loads(text) for key, text in metadata.items() if key not in ("format", "kind", "checksum")}
    return migrate.upgrade_header(metadata.get("kind", ""), header) if header.get("version") == 1 else header


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    checksum = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{tensor.dtype}{list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            for piece in tensor.pieces() if isinstance(tensor, UnreadTensor) else [tensor]:
                checksum = zlib.crc32(_bytes(piece), checksum)
    return f"{checksum:08x}"


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data
