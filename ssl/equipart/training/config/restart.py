"""A run that ended before its first checkpoint starts again from the settings that it stored."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from equipart.common.files import write_json, write_text
from equipart.common.ownership import is_own
from equipart.common.run_files import CONFIG_FILE, FORMAT_VERSION, UnusableRecord, read_record, read_summary
from equipart.errors import InputError
from equipart.training.config.request import Request
from equipart.training.config.resume import differences, makes_same_choices, resumed
from equipart.training.config.stored_reading import check_ranges_again
from equipart.training.stored_records import stored_config

REQUEST_FILE = ".request.json"  # stands in for `config.yaml` while the data is opened


class Attempt(NamedTuple):
    config: dict[str, Any]
    choices: dict[str, str | None]
    has_failed: bool = False


def earlier_attempt(run_dir: Path) -> Attempt | None:
    """What `run_dir` last stored of its settings, or None if no run was started or queued there."""
    if attempt := _recorded(run_dir / REQUEST_FILE):
        return attempt
    summary = read_summary(run_dir)
    path = run_dir / CONFIG_FILE
    if not (path.exists() and (summary or is_own(path))):
        return _recorded(run_dir / "job.json")  # of a sweep
    config = stored_config(run_dir).content
    if not _is_whole(config):
        raise InputError(f"{path} has lost settings; delete it, and type the whole command again")
    return Attempt(config, summary.get("choices", {}), summary.get("status") == "failed")


def restarted(run_dir: Path, request: Request) -> Attempt:
    """What to start from step 0 with: an earlier attempt's settings plus `request`, or else `request` alone.

    Nothing is lost yet, so any setting may change. A command that names its data is whole, and if it differs from the
    attempt or follows its failure, it replaces it.
    """
    new = Attempt(request.config, request.choices)
    earlier = earlier_attempt(run_dir)
    if earlier is None:
        return new
    config = resumed(earlier.config, earlier.choices, request)
    if "fit" in config:
        config["fit"]["keys"] = [key for key in config["fit"]["keys"] if key not in request.keys]
    is_same_recipe = makes_same_choices(earlier.config, earlier.choices, request)
    names_data = request.groups & {"data", "experiment"} or "data._target_" in request.keys
    is_other_data = request.config["data"].get("_target_") != config["data"].get("_target_")  # as Python may pass
    is_other = is_other_data or not is_same_recipe or bool(differences(earlier.config, config))
    if names_data and (is_other or earlier.has_failed):
        return new
    if not is_same_recipe:
        raise InputError(
            f"{run_dir} holds a run with other choices, which ended before its first checkpoint. "
            "Leave them out to start it again, or type the whole command, with data= or experiment="
        )
    if not any(key.startswith("data.value_range") for key in request.keys):
        check_ranges_again(config)  # No weights depend on them yet, and the images may have changed.
    return Attempt(config, earlier.choices)


@contextmanager
def request_kept(run_dir: Path, attempt: Attempt) -> Iterator[None]:
    """Store `attempt` at once, as opening the data may take minutes. An error leaves the folder as it was."""
    path = run_dir / REQUEST_FILE
    earlier = path.read_text(encoding="utf-8") if path.exists() else None
    write_json(path, {"version": FORMAT_VERSION, "config": attempt.config, "choices": attempt.choices})
    try:
        yield
    except Exception:
        if earlier is None:
            path.unlink(missing_ok=True)
        elif path.exists():
            write_text(path, earlier)
        raise


def _recorded(path: Path) -> Attempt | None:
    with suppress(UnusableRecord):
        record = read_record(path)
        if _is_whole(record.get("config")):
            return Attempt(record["config"], record.get("choices") or {})
    return None


def _is_whole(config: Any) -> bool:
    sections = ("data", "views", "encoder", "method")
    return isinstance(config, dict) and all(isinstance(config.get(name), dict) for name in sections)
