"""The settings with which an output folder's images were embedded. `cluster` keeps those that it is not given anew."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from equipart.clusters.folder import KIND, read_summary
from equipart.clusters.model import MODEL_FILE
from equipart.errors import InputError
from equipart.tensor_file import load_tensors
from equipart.terminal import say
from equipart_data.decoding import Decoder

_FLAGS = ("background", "value_range", "max_pixels")


@dataclass(frozen=True)
class Earlier:
    """Empty for a folder that holds no clusters of images."""

    encoder: str | None = None  # its name
    size: int | None = None
    reading: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, out: Path) -> "Earlier":
        if read_summary(out).get("kind") != KIND:
            return cls()
        try:
            header = load_tensors(out / MODEL_FILE, "cluster model")[1]
        except InputError:  # The new results will replace it.
            return cls()
        if not header["architecture"]:
            return cls()
        return cls(header["architecture"]["name"], header["preprocessing"]["size"], header.get("reading") or {})

    def encoder_and_size(
        self, encoder: str | Path | None, size: int | None, out: Path
    ) -> tuple[str | Path | None, int | None]:
        """`--encoder` and `--size`, with the folder's own for either that was left out."""
        if self.encoder is None:
            return encoder, size
        if encoder is None:
            is_resized = size not in (None, self.size) and self.encoder.startswith(("hf:", "timm:"))
            return self.encoder if is_resized else out, size
        return encoder, self.size if size is None and encoder == self.encoder else size

    def kept_reading(self, encoder: str, given: dict[str, Any]) -> dict[str, Any]:
        """The flags for reading files that are not `given`, unless the `encoder` is another one."""
        if encoder != self.encoder:
            return {}
        kept = {key: self.reading[key] for key in _FLAGS if key in self.reading and key not in given}
        for key, value in kept.items():
            if value != getattr(Decoder(), key):
                say(f"keeping the earlier --{key.replace('_', '-')} {value}")
        return kept
