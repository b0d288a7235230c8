"""Break `train` and `cluster` at random moments, repeat the command, and compare the result with an unbroken one.

python scripts/inject_faults.py [--trials 200] [--seed 0] [--first 0]

The trials take the commands and the faults in turn. The seed draws the ranks, the moment and the fault's details.
A trial passes if it ends in the unbroken result, or if a message names the cause; and if nothing earlier is lost.
"""

import argparse
import itertools
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from fault_cases import ClusterCase, TrainCase, require, write_photos
from forked_job import ForkedJob


@dataclass
class Trial:
    case: TrainCase | ClusterCase
    job: ForkedJob
    chance: random.Random
    detail: str = ""
    damaged: Path | None = None
    causes: list[str] = field(default_factory=list)  # A message that names the cause has one of these words.
    mend: Callable[[], None] = lambda: None


def kill_a_rank(trial: Trial) -> None:
    rank = trial.chance.randrange(len(trial.job.ranks))
    trial.job.ranks[rank].kill()
    trial.detail = f"rank {rank}"
    trial.causes = [f"rank {rank}"]


def kill_a_worker(trial: Trial) -> None:
    def workers() -> list[psutil.Process]:
        with suppress(psutil.Error):
            return [child for rank in trial.job.ranks for child in psutil.Process(rank.pid).children()]
        return []

    resume(trial.job)
    trial.detail = "none was left"
    if trial.job.wait_for(lambda: bool(workers())):
        with suppress(psutil.Error, IndexError):
            trial.chance.choice(workers()).kill()
            trial.detail = "killed"
    trial.causes = ["worker"]


def fill_the_disk(trial: Trial) -> None:
    """Rank 0's writes fail in the system call once a file has a certain size."""

    def limit_files(size: int) -> None:
        with suppress(ProcessLookupError):
            resource.prlimit(trial.job.ranks[0].pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    size = trial.chance.choice([0, 100, 3000, 20_000])
    limit_files(size)
    trial.detail = f"files of {size} bytes"
    trial.causes = [str(trial.case.out)]
    trial.mend = lambda: limit_files(resource.RLIM_INFINITY)


def hide_images(trial: Trial) -> None:
    paths = sorted(trial.case.photos.glob("*/*.png"))
    hidden = trial.chance.sample(paths, round(len(paths) * trial.chance.choice([0.02, 0.2, 0.4, 0.9, 1])))
    for path in hidden:
        path.rename(path.with_name(f".{path.name}"))

    def bring_back() -> None:
        for path in hidden:
            path.with_name(f".{path.name}").rename(path)
        hidden.clear()

    trial.detail = f"{len(hidden)} of {len(paths)}"
    trial.causes = ["could not be read", "cannot be read", "could not be used"]
    trial.mend = bring_back


def damage_a_file(trial: Trial) -> None:
    """While the job goes on, after it has been killed, or after it has ended."""
    chance = trial.chance
    when = chance.choice(["live", "killed", "ended"])
    if when == "killed":
        trial.job.kill()
    elif when == "ended":
        resume(trial.job)
        trial.job.wait()
    paths = trial.case.stored_files()
    if not paths:
        trial.detail = "there was none yet"
        return
    path = chance.choice(paths)
    how = chance.choice(["deleted", "emptied", "cut", "zeroed", "garbled"])
    with suppress(FileNotFoundError):  # A live job may just have replaced it.
        _damage(path, how, chance)
    trial.damaged = path
    trial.detail = f"{path.relative_to(trial.case.out)} {how}, {when}"
    trial.causes = [path.name, *(["checkpoint"] if path.parent.name == "checkpoints" else [])]


def _damage(path: Path, how: str, chance: random.Random) -> None:
    size = path.stat().st_size
    start = chance.randrange(max(size, 1))
    length = min(size - start, chance.choice([16, 500, 20_000]))
    if how == "deleted":
        path.unlink()
    elif how in ("emptied", "cut"):
        os.truncate(path, start if how == "cut" else 0)
    else:
        with path.open("r+b") as file:
            file.seek(start)
            file.write(bytes(length) if how == "zeroed" else chance.randbytes(length))


FAULTS = {
    "a killed rank": kill_a_rank,
    "a killed worker": kill_a_worker,
    "a full disk": fill_the_disk,
    "vanishing images": hide_images,
    "a damaged file": damage_a_file,
}


def on_each_change(folder: Path, action: Callable[[], None]) -> None:
    """Have this process call `action` before it writes, renames or deletes anything in `folder`."""
    pid = os.getpid()

    def audit(event: str, arguments: tuple[object, ...]) -> None:
        is_write = event == "open" and isinstance(arguments[2], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        is_change = is_write or event in ("os.rename", "os.remove")
        if is_change and str(arguments[0]).startswith(str(folder)) and os.getpid() == pid:
            action()

    sys.addaudithook(audit)


def start_and_pause(case: TrainCase | ClusterCase, ranks: int, moment: int) -> ForkedJob:
    """A job whose rank 0 has stopped itself before its change number `moment`."""
    counter = itertools.count()

    def pause() -> None:
        if next(counter) == moment:
            os.kill(os.getpid(), signal.SIGSTOP)

    job = ForkedJob(case.command, ranks, lambda: on_each_change(case.out, pause))
    first = psutil.Process(job.ranks[0].pid)
    job.wait_for(lambda: job.ranks[0].exitcode is None and first.status() == psutil.STATUS_STOPPED)
    return job


def resume(job: ForkedJob) -> None:
    if job.ranks[0].exitcode is None:
        os.kill(job.ranks[0].pid, signal.SIGCONT)


def run_unbroken(case: TrainCase | ClusterCase, ranks: int) -> tuple[dict[str, object], int]:
    """The result, and how many changes the job makes to its folder."""
    case.reset()
    job = ForkedJob(case.command, ranks, lambda: on_each_change(case.out, lambda: print("change", flush=True))).wait()
    require(job.has_succeeded, job.output)
    return case.result(), job.output.splitlines().count("change")


def run_trial(trial: Trial, fault: Callable[[Trial], None], expected: dict[str, object]) -> str:
    """Returns how the trial ended, or raises an AssertionError."""
    case = trial.case
    job = trial.job
    if trial.chance.random() < 0.5:  # Otherwise the fault comes exactly between two changes.
        resume(job)
        time.sleep(trial.chance.uniform(0, 0.1))
    case.note_what_is_stored()
    fault(trial)
    resume(job)
    end = time.monotonic() + trial.chance.choice([0.05, 0.5, 600])
    job.wait_for(lambda: time.monotonic() > end, pause=0.02)
    trial.mend()
    job.wait()
    trial.mend()

    def names_cause(attempt: ForkedJob) -> bool:
        messages = [line for line in attempt.output.splitlines() if line.startswith(("error:", "warning:", "/"))]
        return any(cause in message for cause in trial.causes for message in messages)

    has_refused = any(rank.exitcode == 1 for rank in job.ranks)
    require("Traceback" not in job.output, "a traceback")
    require(not has_refused or names_cause(job) or trial.damaged is not None, "the error does not name the cause")
    case.check_nothing_is_lost(trial.damaged)

    again = ForkedJob(case.command, len(job.ranks)).wait()
    require("Traceback" not in again.output, f"a traceback when repeated:\n{again.output}")
    case.check_nothing_is_lost(trial.damaged)
    if not again.has_succeeded:
        require(trial.damaged is not None and names_cause(again), f"it cannot be repeated:\n{again.output}")
        return "refused by name"
    different = [name for name, value in case.result().items() if value != expected[name]]
    if not different:
        return "identical"
    require(names_cause(job) or names_cause(again), f"{different} differ without a word:\n{again.output}")
    is_explained = case.explains(different, trial.damaged, had_gaps=fault is hide_images)
    require(is_explained, f"{different} differ:\n{again.output}")
    return "reported"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first trial")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2], help="the numbers of ranks to draw from")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)

    home = Path(tempfile.mkdtemp(prefix="faults-")).resolve()
    write_photos(home / "photos")
    cases = {"train": TrainCase(home), "cluster": ClusterCase(home)}
    unbroken = {(name, ranks): run_unbroken(case, ranks) for name, case in cases.items() for ranks in options.ranks}
    kinds = list(itertools.product(FAULTS, cases))
    endings: dict[tuple[str, str], Counter[str]] = {kind: Counter() for kind in kinds}
    for number in range(options.first, options.first + options.trials):
        fault, command = kinds[number % len(kinds)]
        chance = random.Random(f"{options.seed} {number}")
        ranks = chance.choice(options.ranks)
        expected, changes = unbroken[command, ranks]
        moment = chance.randrange(changes)
        if fault in ("a killed worker", "vanishing images"):
            # While images are read. At change 0 a run has not listed them yet, and fewer would be no fault.
            moment = chance.randrange(1, round(changes * cases[command].reading_fraction))
        cases[command].reset()
        trial = Trial(cases[command], start_and_pause(cases[command], ranks, moment), chance)
        try:
            ending = run_trial(trial, FAULTS[fault], expected)
        except (AssertionError, TimeoutError) as error:
            trial.mend()
            ending = "FAILED"
            print(f"{error}\nThe broken job printed:\n{trial.job.output}")
        endings[fault, command][ending] += 1
        print(f"{number}: {command} on {ranks}, change {moment} of {changes}, {fault} ({trial.detail}): {ending}")

    shutil.rmtree(home)
    for (fault, command), counts in endings.items():
        print(f"{command}, {fault}: " + ", ".join(f"{count} {ending}" for ending, count in counts.items()))
    sys.exit(any("FAILED" in counts for counts in endings.values()))


if __name__ == "__main__":
    main()
