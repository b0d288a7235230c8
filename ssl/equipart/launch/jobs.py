"""`job.json` and `log.txt`, which a sweep adds to each of its runs' folders."""

import dataclasses
import hashlib
import json
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from equipart.errors import InputError
from equipart.files import write_json
from equipart.run_files import FORMAT_VERSION, read_record
from equipart.schema import defining_settings

JOB_FILE = "job.json"
LOG_FILE = "log.txt"
ATTEMPT_MARK = "--- "  # starts the line before each attempt in the log

_LONGEST_LABEL = 48


@dataclass
class Job:
    config: dict[str, Any]  # resolved, so that no YAML file is read again
    overrides: dict[str, str]
    swept: list[str]
    code: str = ""  # the name of the frozen copy
    slurm_job: str | None = None
    slurm_name: str | None = None
    runner: str | None = None  # the folder that a local sweep locks until this job has ended
    exit_status: int | None = None  # of a local job
    asked: list[str] | None = None  # the keys and groups that were typed, or set in the user's own files
    choices: dict[str, str | None] | None = None  # of every group

    @classmethod
    def load(cls, run_dir: Path) -> Self | None:
        if not (record := read_record(run_dir / JOB_FILE)):
            return None
        try:
            record = {"asked": None, "choices": None} | record
            return cls(**{field.name: record[field.name] for field in dataclasses.fields(cls)})
        except KeyError as error:
            raise InputError(f"{run_dir / JOB_FILE} is damaged: it has no {error}") from error

    def save(self, run_dir: Path) -> None:
        run_dir.mkdir(exist_ok=True)
        write_json(run_dir / JOB_FILE, {"version": FORMAT_VERSION} | dataclasses.asdict(self))

    @property
    def fingerprint(self) -> str:
        """Equal for equal settings, however they were typed."""
        settings = defining_settings(self.config, self.swept)
        whole = {key: int(value) for key, value in settings.items() if isinstance(value, float) and value.is_integer()}
        return hashlib.sha256(json.dumps(settings | whole, sort_keys=True).encode()).hexdigest()[:10]

    @property
    def folder_name(self) -> str:
        """Such as `method-dino_lr-0.01_seed-1_5d41402abc`."""
        parts = [f"{key.rpartition('.')[2]}-{self.overrides[key].rstrip('/').rpartition('/')[2]}" for key in self.swept]
        label = "_".join(re.sub(r"[^A-Za-z0-9.]+", "-", part).strip("-.") for part in parts)
        return f"{label[:_LONGEST_LABEL] or 'run'}_{self.fingerprint}"


def mark_attempt(run_dir: Path, what: str) -> None:
    """Errors above this line of the log belong to earlier attempts."""
    run_dir.mkdir(exist_ok=True)
    with (run_dir / LOG_FILE).open("a", encoding="utf-8") as log:
        log.write(f"\n{ATTEMPT_MARK}{time.strftime('%Y-%m-%d %H:%M:%S')} {what}\n")
