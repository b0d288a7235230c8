"""The folder of a run that was given no `run_dir`."""

import itertools
import json
import os
import socket
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from equipart.storage.files import write_text


def unnamed_folder(config: dict[str, Any]) -> Path:
    """A new folder under `runs/`, or the one that an earlier attempt of this same launch made."""
    root = Path("runs").absolute()
    config_hash = zlib.crc32(json.dumps(config, sort_keys=True).encode())
    may_be_restart = {f"{launch} {config_hash}": restarted for launch, restarted in _launch_ids().items()}
    for path in sorted(root.glob("*/.launch"), reverse=True):
        if any(may_be_restart.get(line) for line in path.read_text().splitlines()):
            return path.parent

    stamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    for number in itertools.count(1):
        folder = root / (stamp if number == 1 else f"{stamp}_{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    if may_be_restart:
        write_text(folder / ".launch", "\n".join(may_be_restart))
    return folder


def _launch_ids() -> dict[str, bool]:
    """What identifies this launch over its restarts, and whether this process may be a restart of it."""
    launches = {}
    if error_file := os.environ.get("TORCHELASTIC_ERROR_FILE"):  # AGENT'S FOLDER/attempt_N/RANK/error.json
        launches[f"torchrun {socket.gethostname()} {os.getppid()} {Path(error_file).parent.parent.parent}"] = True
    if job := os.environ.get("SLURM_JOB_ID"):
        launches[f"slurm {job}"] = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
    return launches
