"""What a sweep adds to its folder: each run's `job.json` and `log.txt`, and a folder for each launch."""

import dataclasses
import hashlib
import json
import re
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from equipart.common.schema import SECTIONS, defining_settings
from equipart.common.validation import check_arguments
from equipart.errors import InputError
from equipart.storage.records import FORMAT_VERSION, UnusableRecord, read_record
from equipart.storage.result_folder import ResultFolder

JOB_FILE = "job.json"
LOG_FILE = "log.txt"
CANCEL_FILE = "cancel"  # in a local runner's folder
ATTEMPT_MARK = "--- "  # starts the line before each attempt in the log

_MAX_LABEL_LENGTH = 48
_NAME_PATTERNS = {"slurm_job": r"\d+(_\d+)?", "slurm_name": r"[\w.-]+", "runner": r"\.runner-\w+"}


@dataclass
class Job:
    """The content of `job.json`."""

    config: dict[str, Any]  # resolved, so that no YAML file is read again
    overrides: dict[str, str]
    swept: list[str]
    code: str = ""  # the folder name of the code snapshot
    slurm_job: str | None = None
    slurm_name: str | None = None
    runner: str | None = None  # the folder that a local sweep keeps locked until this job has ended
    exit_status: int | None = None  # of a local job
    asked: list[str] = field(default_factory=list)  # the keys and groups that were typed, or set in the user's files
    choices: dict[str, str | None] = field(default_factory=dict)  # the option of every group
    extend: int | None = None  # the epochs to extend the run to, once it is finished

    @classmethod
    def load(cls, run_dir: Path) -> Self | None:
        record = read_record(run_dir / JOB_FILE)
        if not record:
            return None
        record.setdefault("extend", None)
        try:
            fields = {each.name: record[each.name] for each in dataclasses.fields(cls)}
            job = cls(**check_arguments(cls, fields, ""))
            job._check()
        except KeyError as error:
            raise UnusableRecord(f"{run_dir / JOB_FILE} is damaged: it has no {error}") from error
        except InputError as error:
            raise UnusableRecord(f"{run_dir / JOB_FILE} is damaged: {error}") from error
        return job

    def _check(self) -> None:
        """The file may be someone else's, and these values become paths and arguments of SLURM's commands."""
        for key, pattern in _NAME_PATTERNS.items():
            value = getattr(self, key)
            if value is not None and not re.fullmatch(pattern, value):
                raise InputError(f"{key} cannot be {value!r}")
        for key, value in {"config": self.config, "overrides": self.overrides, "choices": self.choices}.items():
            if not isinstance(value, dict):
                raise InputError(f"{key} cannot be {value!r}")
        for key, value in self.overrides.items():
            if not isinstance(value, str):
                raise InputError(f"the override {key} cannot be {value!r}")
        for section in ("data", "views", "encoder", "method", *(SECTIONS.keys() & self.config.keys())):
            if not isinstance(self.config.get(section), dict):
                raise InputError(f"its config has no {section} settings")

    def save(self, run_dir: Path) -> None:
        """A `job.json` that is damaged, edited or someone else's is kept beside the new one."""
        ResultFolder(run_dir).write_json(JOB_FILE, {"version": FORMAT_VERSION} | dataclasses.asdict(self))

    @property
    def fingerprint(self) -> str:
        """A hash of the settings, independent of how they were written: 1.0 equals 1."""
        settings = defining_settings(self.config, self.swept)
        for key, value in settings.items():
            if isinstance(value, float) and value.is_integer():
                settings[key] = int(value)
        text = json.dumps(settings, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:10]

    @property
    def folder_name(self) -> str:
        """Such as `method-dino_lr-0.01_seed-1_5d41402abc`."""
        parts = []
        for key in self.swept:
            name = key.rpartition(".")[2]
            value = self.overrides[key].strip("'").rstrip("/").rpartition("/")[2]  # of a path, the last component
            parts.append(re.sub(r"[^A-Za-z0-9.]+", "-", f"{name}-{value}").strip("-."))
        label = "_".join(parts)[:_MAX_LABEL_LENGTH] or "run"
        return f"{label}_{self.fingerprint}"


def mark_attempt(run_dir: Path, event: str) -> None:
    """Append a separator to the log. Errors above it belong to earlier attempts."""
    run_dir.mkdir(exist_ok=True)
    with (run_dir / LOG_FILE).open("a", encoding="utf-8") as log:
        log.write(f"\n{ATTEMPT_MARK}{time.strftime('%Y-%m-%d %H:%M:%S')} {event}\n")


def make_launch_folder(parent: Path, prefix: str) -> Path:
    """A new folder with a unique name, open to whoever may use `parent`."""
    parent.mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    with suppress(OSError):  # Some file systems have no modes.
        folder.chmod(parent.stat().st_mode)
    return folder
