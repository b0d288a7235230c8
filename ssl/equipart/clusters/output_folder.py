"""The output folder of `cluster`: locking it, and refusing one whose files would be lost."""

from contextlib import ExitStack
from pathlib import Path
from typing import Self

from equipart.clusters.embeddings_file import EMBEDDINGS_FILE, read_embeddings
from equipart.clusters.history import HISTORY_FILE
from equipart.clusters.writer import RESULT_FILES, STAGED_FILES
from equipart.common.files import lock_folder
from equipart.common.ownership import adopt, was_written
from equipart.common.run_files import CONFIG_FILE, MODEL_FILE, SUMMARY_FILE, read_summary
from equipart.common.staging import STAGING_FOLDER, check_staging_is_ours, complete_move
from equipart.common.tensor_file import stored_kind
from equipart.distributed import on_rank0
from equipart.errors import InputError

KIND = "clusters"  # in summary.json, where a run has no kind


class OutputFolder:
    """A collective context in which rank 0 holds the folder's lock. `embeds` says whether the inputs are images."""

    def __init__(self, path: Path, *, embeds: bool) -> None:
        self.path = path
        self._embeds = embeds
        self._lock = ExitStack()

    def __enter__(self) -> Self:
        on_rank0(self._open)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def _open(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file, and must be a folder")
        check_staging_is_ours(self.path, (*STAGED_FILES, SUMMARY_FILE, EMBEDDINGS_FILE))
        self._check_replaceable()
        self.path.mkdir(parents=True, exist_ok=True)
        self._lock.enter_context(lock_folder(self.path))
        complete_move(self.path)
        self._adopt_early_files()

    def _check_replaceable(self) -> None:
        summary = read_summary(self.path, strict=False)
        config = self.path / CONFIG_FILE
        if config.exists() and (summary or was_written(config)) and summary.get("kind") != KIND:
            raise InputError(f"{self.path} holds a training run; give it as --encoder, and another folder as --out")

        is_ours = holds_clusters(self.path) or any(self.path.glob(f"{STAGING_FOLDER}/*"))
        foreign = [] if is_ours else [name for name in (*RESULT_FILES, SUMMARY_FILE) if (self.path / name).exists()]
        embeddings = self.path / EMBEDDINGS_FILE
        had_encoder = summary.get("encoder") or (embeddings.exists() and was_written(embeddings))
        if self._embeds and embeddings.exists() and not had_encoder and read_embeddings(embeddings) is None:
            foreign.append(EMBEDDINGS_FILE)
        if foreign:
            raise InputError(f"{self.path / foreign[0]} is not from `cluster` and would be lost; use another --out")
        if not self._embeds and had_encoder:
            raise InputError(f"{self.path} holds clusters of images, whose encoder would be lost; use another --out")

    def _adopt_early_files(self) -> None:
        """A folder may have no record of its files. These show whose they are, while a table may have been edited."""
        if holds_clusters(self.path):
            adopt(self.path / SUMMARY_FILE)
        if holds_clusters(self.path) and stored_kind(self.path / MODEL_FILE) == "cluster model":
            adopt(self.path / MODEL_FILE)
        if stored_kind(self.path / HISTORY_FILE):
            adopt(self.path / HISTORY_FILE)
        if self._embeds and read_embeddings(self.path / EMBEDDINGS_FILE) is not None:
            adopt(self.path / EMBEDDINGS_FILE)


def holds_clusters(folder: Path) -> bool:
    """Whether `cluster` has written results there, even if their summary is lost."""
    if read_summary(folder, strict=False).get("kind") == KIND:
        return True
    return was_written(folder / SUMMARY_FILE) and not was_written(folder / CONFIG_FILE)
