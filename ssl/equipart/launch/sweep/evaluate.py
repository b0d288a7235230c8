"""`equipart eval SWEEP`: scores the finished runs under a folder in turn, each on all ranks."""

from datetime import timedelta
from pathlib import Path

import torch

from equipart.common.console import say, warn
from equipart.distributed import generalized_all_gather, on_rank0
from equipart.distributed.groups import side_group
from equipart.distributed.watchdog import watched_job
from equipart.errors import InputError, describe_error
from equipart.launch.sweep.status import RunState, find_runs, survey
from equipart.launch.sweep.status_tables import print_tables
from equipart.storage.records import is_run_folder
from equipart.training.evaluate import RunEvaluator
from equipart_data import DataError
from equipart_data.sources.locations import hide_credentials

_AGREEMENT_SECONDS = 120


def holds_runs(folder: Path) -> bool:
    """Whether there are runs under `folder`, which is not one itself."""
    if not folder.is_dir() or is_run_folder(folder):
        return False
    return any(run_dir != folder.absolute() for run_dir in find_runs(folder))


def evaluate_sweep(folder: Path, *, data: str | None, split: str | None, data_root: str | None, device: str) -> None:
    """Score the runs that lack these scores, and print the comparison. Those that fail are reported at the end."""
    with watched_job(device) as torch_device:
        evaluator = RunEvaluator(torch_device, data=data, split=split, data_root=data_root)
        states = on_rank0(lambda: survey(find_runs(folder)))
        scored = skipped = 0
        failures: dict[str, list[str]] = {}
        for number, state in enumerate(states, 1):
            name = str(state.run_dir.relative_to(folder.absolute()))
            heading = f"{number}/{len(states)} {name}: "
            if not state.has_results:
                say(f"{heading}left out, since it is not finished ({state.status})")
            elif isinstance(outcome := _try_to_score(evaluator, state, heading), str):
                failures.setdefault(outcome, []).append(name)
            else:
                scored, skipped = scored + outcome, skipped + (not outcome)

        if scored or skipped:
            say(f"scored {scored} of {len(states)} runs; {skipped} had these scores already\n")
            on_rank0(lambda: print_tables(folder, survey(find_runs(folder), with_scores=True)))
    lines = [f"{_list_runs(names)} could not be scored: {reason}" for reason, names in failures.items()]
    for line in lines[:-1]:
        warn(line)
    if lines:
        raise InputError(lines[-1])
    if not (scored or skipped):
        raise InputError(f"no run under {folder} has finished; `equipart eval RUN` scores a run's newest checkpoint")


def _try_to_score(evaluator: RunEvaluator, state: RunState, heading: str) -> bool | str:
    """Whether the run had to be scored, or else why it cannot be. All ranks get the same answer."""
    channel = side_group("the outcome of scoring a run", timedelta(seconds=_AGREEMENT_SECONDS))
    try:
        outcome: bool | str = evaluator.score_unless_done(state.run_dir, heading)
        failure = None
    except Exception as error:  # A user's method or loader may raise anything.
        is_explained = isinstance(error, InputError | DataError)
        outcome = hide_credentials(str(error)) if is_explained else describe_error(error)
        failure = error
    try:
        outcomes = generalized_all_gather(outcome, channel)
    except RuntimeError as error:  # This rank failed alone. The others are inside a collective, and cannot go on.
        raise failure or error from None
    del failure  # Its traceback holds the networks.
    torch.cuda.empty_cache()
    return next((each for each in outcomes if isinstance(each, str)), outcome)


def _list_runs(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
