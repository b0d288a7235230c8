"""A list of image paths."""

from pathlib import Path

from equipart_data.scan import Progress


def read_path_list(
    path: Path, progress: Progress | None
) -> tuple[Path, dict[str, dict[str, str | None]], list[tuple[str, str]]]:
    return path.parent, {"train": dict.fromkeys(filter(None, path.read_text().splitlines()))}, []
