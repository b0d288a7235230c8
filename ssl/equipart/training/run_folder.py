"""A run's folder: choosing it, locking it, keeping its summary, and refusing to mix two runs in it."""

import shlex
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import yaml

from equipart.clusters.folder.output import RESULT_FILES
from equipart.common.console import say, warn
from equipart.common.schema import mark_of
from equipart.distributed import get_rank, on_rank0
from equipart.errors import InputError, RankFailure, describe_error
from equipart.models.encoder import ENCODER_FILE
from equipart.storage.ownership import is_own, replace_json, replace_text, was_written
from equipart.storage.records import (
    BASELINE_FILE,
    CONFIG_FILE,
    FORMAT_VERSION,
    MODEL_FILE,
    SUMMARY_FILE,
    has_checkpoint,
    has_progress,
    lost_results,
)
from equipart.storage.result_folder import ResultFolder
from equipart.storage.tensor_file import load_tensors
from equipart.training.checkpoints import Checkpoints
from equipart.training.code_version import code_hashes
from equipart.training.config.merge import (
    REQUEST_FILE,
    Differences,
    find_differences,
    request_kept,
    restarted,
    resumed,
    retuned,
)
from equipart.training.config.settings import Settings
from equipart.training.logging.sinks import METRICS_FILE, TENSORBOARD_FOLDER, warn_of_lost_lines
from equipart.training.run_images import RECORD_FILE, ImageRecord, resumed_source
from equipart.training.stored_records import config_in_checkpoint, stored_config, stored_summary
from equipart.training.unnamed_runs import unnamed_folder
from equipart_data import Source
from equipart_data.sources.credentials import hide_credentials

# Whose files a run's folder holds, and whether a finished run still has its results.

_KINDS = {MODEL_FILE: "cluster model", ENCODER_FILE: "encoder", BASELINE_FILE: "baseline"}
_RUN_FILES = (
    CONFIG_FILE,
    METRICS_FILE,
    RECORD_FILE,
    *RESULT_FILES,
    *_KINDS,
    f"{TENSORBOARD_FOLDER}/projector_config.pbtxt",
)


def check_new_run(run_dir: Path, summary: dict[str, Any]) -> None:
    """Refuse to start from step 0 where that would lose something. `summary` is that of an earlier attempt."""
    has_begun = bool(summary) or is_own(run_dir / CONFIG_FILE)
    found = [name for name in _RUN_FILES if (run_dir / name).exists()]
    if found and not has_begun:
        raise InputError(f"{run_dir} holds files that a run would overwrite: {', '.join(found)}; use another run_dir")
    step = summary.get("step")
    if step and summary.get("status") in ("stopped", "collapsed"):
        raise InputError(f"{run_dir} has lost its checkpoint of step {step}; restore it, or use a new run_dir")
    if not summary and (run_dir / ENCODER_FILE).exists():
        raise InputError(f"{run_dir} holds a trained encoder, but no {SUMMARY_FILE} or checkpoint; use a new run_dir")
    if step:
        warn(f"{run_dir} ended at step {step} with no checkpoint, so it starts again")


def has_whole_results(run_dir: Path) -> bool:
    """False if a finished run has lost some of its results, and can make them again."""
    lost = lost_results(run_dir)
    lost += [name for name in (MODEL_FILE, ENCODER_FILE) if name not in lost and _is_damaged(run_dir / name)]
    if not lost:
        warn_of_lost_lines(run_dir / METRICS_FILE, Checkpoints(run_dir).newest_header().get("metrics_lines", 0))
        for path in (run_dir / name for name in RESULT_FILES):
            if was_written(path) and not is_own(path):
                say(f"{path} has changed since the run wrote it; to have it made again, move it away")
        return True
    if not has_checkpoint(run_dir):
        warn(f"{run_dir} has lost {', '.join(lost)}, and has no checkpoint to make its results again from")
        return True
    warn(f"{run_dir} has lost {', '.join(lost)}, so its results are made again from the checkpoint")
    return False


def _is_damaged(path: Path) -> bool:
    try:
        load_tensors(path, _KINDS[path.name])
    except InputError:
        return True
    return False


_KEPT_ON_RESUME = ("loss", "skipped_steps", "unreadable", "initial", "health", "choices", "changes")  # of the summary
_MAX_LISTED = 5


class RunFolder:
    """A collective context. Every rank knows the summary; rank 0 holds the lock, and alone touches the files.

    `config` is what the run goes on with: for a stored run, its own settings with those that were asked for.
    `is_finished` says that the run is done, and that none of its files has to be made again.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = ExitStack()
        self._has_begun = False
        self._has_warned = False
        self._data: dict[str, Any] = {}
        self._new_record: ImageRecord | None = None  # on rank 0

    def __enter__(self) -> Self:
        try:
            self.path = on_rank0(self._create_and_lock)
            self.files = ResultFolder(self.path)
            self.summary = on_rank0(self._read_summary)
            self._is_resumed = on_rank0(lambda: has_progress(self.path))
            self._code = on_rank0(lambda: code_hashes(self._settings))
            self._changes: Differences = {}
            self.is_finished = False
            if self._is_resumed:
                self.config, self._changes, self.is_finished = on_rank0(self._choose_config)
            else:
                self.config, self._choices = on_rank0(self._choose_first_config)
        except BaseException:
            self._lock.close()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: Any) -> None:
        try:
            if isinstance(error, InputError | RankFailure):
                self.fail(str(error))
            elif error is not None:
                self.fail(describe_error(error))
        finally:
            self._lock.__exit__(kind, error, trace)

    def check_data(self, source: Source) -> Source:
        """Refuse a `source` with other images than the stored run's. Return it, with gaps for files that are gone."""
        has_record = False
        if self._is_resumed:
            source, has_record = resumed_source(self.path, self.summary, source)
        images = source.splits["train"].images

        def describe() -> dict[str, Any]:
            if has_record and "data" in self.summary:
                return dict(self.summary["data"])
            if not has_record:
                self._new_record = ImageRecord.of(images)
            fingerprint = self._new_record.fingerprint if self._new_record else images.fingerprint()
            return {"images": len(images), "fingerprint": fingerprint}

        self._data = on_rank0(describe)
        return source

    def begin(self, config: dict[str, Any], *, step: int, steps: int) -> None:
        """Mark the run as running from `step`, drop the scores of an earlier stop, and store `config`."""
        kept = {}
        if self._is_resumed:
            kept = {key: self.summary[key] for key in _KEPT_ON_RESUME if key in self.summary}
        elif self._choices:
            kept["choices"] = self._choices
        for key, (was, now) in self._changes.items():
            say(f"from step {step}, {key} is {now}; it was {was}")
            kept.setdefault("changes", []).append({"step": step, "key": key, "was": was, "now": now})

        restarts = self.summary.get("restarts", -1) + 1
        self.summary = {"version": FORMAT_VERSION, "status": "running"}
        self.update(step=step, steps=steps, data=self._data, code=self._code, restarts=restarts, **kept)
        self.config_text = yaml.safe_dump(config | {"run_dir": str(self.path)}, sort_keys=False, allow_unicode=True)
        on_rank0(lambda: replace_text(self.path / CONFIG_FILE, self.config_text))
        on_rank0(lambda: (self.path / REQUEST_FILE).unlink(missing_ok=True))
        on_rank0(self._save_new_record)
        self._has_begun = True

    def update(self, **fields: Any) -> None:
        """Change the summary, and write it."""
        self.summary |= fields
        on_rank0(self.write_summary)

    def write_summary(self) -> None:
        """Not collective."""
        if get_rank() == 0:
            replace_json(self.path / SUMMARY_FILE, self.summary)

    def try_to_write_summary(self) -> None:
        """Like `write_summary`, for a report of progress, whose loss must not end the run."""
        try:
            self.write_summary()
        except OSError as error:
            if not self._has_warned:
                warn(f"the summary was not updated, and training goes on: {error}")
            self._has_warned = True

    def fail(self, error: str) -> None:
        """Not collective. An attempt that has not begun, such as a refused one, leaves the folder as it was."""
        if self._has_begun and self.summary["status"] == "running":
            self.summary |= {"status": "failed", "error": hide_credentials(error)}
            with suppress(OSError):  # The disk may be the trouble, and the first error is the one to report.
                self.write_summary()

    def _create_and_lock(self) -> Path:
        path = Path(self._settings.run_dir or unnamed_folder(self._settings.config))
        self._lock.enter_context(ResultFolder(path).lock())
        return path

    def _read_summary(self) -> dict[str, Any]:
        summary, damage = stored_summary(self.path)
        if damage:
            warn(f"{damage}; it is made again from the checkpoint")
        return summary

    def _save_new_record(self) -> None:
        if self._new_record is not None:
            self._new_record.save(self.path)
        self._new_record = None

    def _choose_first_config(self) -> tuple[dict[str, Any], dict[str, str | None]]:
        """The config to start from step 0 with, and its group choices."""
        check_new_run(self.path, self.summary)
        attempt = restarted(self.path, self._settings.request)
        if attempt.config is self._settings.request.config:
            attempt = attempt._replace(config=self._settings.config)  # It may have come from another folder's run.
        else:
            self._say_what_is_kept(attempt.config)
        self._lock.enter_context(request_kept(self.path, attempt))
        return attempt.config, attempt.choices

    def _choose_config(self) -> tuple[dict[str, Any], Differences, bool]:
        """The config to go on with, how it differs from the one that the run had, and `is_finished`."""
        request = self._settings.request
        stored, damage = stored_config(self.path)
        config = resumed(stored, self.summary.get("choices", {}), request)
        changes = find_differences(stored, config)
        refused = {key: values for key, values in changes.items() if mark_of(key).on_resume == "fixed"}
        edits = self._edits(stored)
        if edits:
            warn(f"{self.path / CONFIG_FILE} has been edited: {_list_changes(edits, '{} was {} and is now {}')}")
        if refused:
            longer = ""
            if "train.epochs" in refused and has_checkpoint(self.path):
                longer = f". To train on from its networks, add {shlex.quote(f'init_from={self.path}')} to that"
            raise InputError(
                f"{self.path} holds a run with other settings: {_list_changes(refused, '{} was {} and is now {}')}. "
                f"Repeat its settings to resume it, or use a new run_dir{longer}"
            )

        if damage:
            warn(f"{damage}; it is made again from the checkpoint")
        changes |= self._changed_code()
        is_finished = self.summary.get("status") == "done" and not damage and has_whole_results(self.path)
        if is_finished and changes:
            warn(f"a finished run keeps its settings: {_list_changes(changes, '{} is {}, not {}')}")
        self._say_what_is_kept(stored)
        return config, edits | changes, is_finished

    def _say_what_is_kept(self, stored: dict[str, Any]) -> None:
        if newer := retuned(stored, self._settings.request):
            say(f"the run keeps its stored settings: {_list_changes(newer, '{} is {}, where a new run would get {}')}")

    def _changed_code(self) -> Differences:
        """The parts whose source has changed. Releases stored no hashes, and the rest of equipart keeps its results."""
        stored = self.summary.get("code", {})
        parts = sorted((stored.keys() & self._code.keys()) - {"equipart"})
        return {f"{part}.code": (stored[part], self._code[part]) for part in parts if stored[part] != self._code[part]}

    def _edits(self, stored: dict[str, Any]) -> Differences:
        """What someone has changed in `config.yaml`."""
        original = None if is_own(self.path / CONFIG_FILE) else config_in_checkpoint(self.path)
        return find_differences(original, stored) if original else {}


def _list_changes(changes: Differences, template: str) -> str:
    items = [template.format(key, *values) for key, values in changes.items()]
    if len(items) > _MAX_LISTED:
        items = [*items[:_MAX_LISTED], f"and {len(items) - _MAX_LISTED} more"]
    return "; ".join(items)
