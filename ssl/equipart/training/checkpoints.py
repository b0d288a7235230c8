"""Checkpoints: one file per step, written in the background, for any number of ranks to load.

Only rank 0 needs the file. It checks all of it first, and then sends each piece at the moment that the ranks use it.
Each also has a copy of the run's config and summary, for `config/stored.py` to fall back on.
"""

import copy
import itertools
import re
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from equipart.common.console import warn
from equipart.distributed import broadcast, broadcast_object, get_global_gloo_group, get_rank, on_rank0
from equipart.distributed.shards import gather_whole, split_like
from equipart.errors import InputError
from equipart.methods import FeatureBank, Method, Queue
from equipart.models import Encoder
from equipart.models.factory import feature_options
from equipart.models.saved_names import from_saved_names, loadable_state, to_saved_names
from equipart.models.weight_file import public_origin
from equipart.storage import migrate
from equipart.storage.files import atomic
from equipart.storage.tensor_file import DamagedFile, load_tensors, read_header, save_tensors, under_prefix, with_prefix
from equipart.storage.unread_tensor import Read, UnreadTensor

ENCODER_KEYS = "method.student.encoder.backbone."
_TIMM_REPOSITORIES = ("timm:hf-hub:", "timm:local-dir:")


@dataclass(frozen=True)
class Checkpoint:
    """The state of the run in `run_dir` after `step` steps. Using a tensor of it is collective."""

    run_dir: Path
    step: int
    state: dict[str, Tensor]
    encoder: dict[str, Any] | None  # `Encoder.describe()`. The first release did not store it.
    metrics_lines: int  # how many `metrics.jsonl` had

    def build_encoder(self, build: Callable[..., Encoder], node: dict[str, Any]) -> Encoder:
        """An encoder to load the state into, with the preprocessing that the run had.

        `build` makes a new one from `node`, the config's section `encoder`.
        """
        name = node.get("name", "")
        weights = under_prefix(ENCODER_KEYS, self.state)
        if self.encoder is None:
            return cast(Encoder, migrate.build_format_1_encoder(build, node, weights))
        self._check_optimizer_order(self.encoder["architecture"])
        if node.get("weights") is not None or name.startswith(_TIMM_REPOSITORIES):  # Either may be gone by now.
            return Encoder.restore(self.encoder, weights, folder=self.run_dir)

        options = feature_options(name, self.encoder)
        encoder = build(**{key: value for key, value in options.items() if value is not None or key not in node})
        stored = {key: self.encoder["preprocessing"][key] for key in ("mean", "std", "crop_fraction")}
        encoder.preprocessing = replace(encoder.preprocessing, **stored)
        encoder.origin = self.encoder.get("origin", encoder.origin)
        return encoder

    def copy_networks(self, method: Method) -> None:
        """Load all networks, prototypes and teachers. Queues, banks and pseudo-labels belong to the earlier images."""
        stored = loadable_state(method, under_prefix("method.", self.state))
        memories = [f"{name}." for name, part in method.named_modules() if isinstance(part, FeatureBank | Queue)]
        own_buffers = dict(method.named_buffers(recurse=False))
        state = {}
        for name, tensor in method.state_dict().items():
            fits = name in stored and stored[name].shape == tensor.shape
            if name.startswith(tuple(memories)) or (name in own_buffers and not (fits and tensor.is_floating_point())):
                continue
            if not fits:
                found = "is missing"
                if name in stored:
                    found = f"has the shape {list(stored[name].shape)}, not {list(tensor.shape)}"
                raise InputError(
                    f"init_from: {self.run_dir} has other networks: its {name} {found}. "
                    f"To start from its encoder alone, use encoder.weights={self.run_dir}"
                )
            state[name] = stored[name]
        method.load_state_dict(_read_into_place(method, state), strict=False)

    def _check_optimizer_order(self, architecture: dict[str, Any]) -> None:
        """The state of `optim._target_` is stored by position, and transformers 5 reordered many models' parameters."""
        if "optimizer.outline" in self.state and architecture["name"].startswith("hf:"):
            used = architecture["options"]["config"].get("transformers_version")
            if used and used.partition(".")[0] != version("transformers").partition(".")[0]:
                raise InputError(
                    f"the state of optim._target_ fits the parameters of transformers {used}. Resume after "
                    f"pip install transformers=={used}, or start a new run from this one with init_from="
                )


class Checkpoints:
    """Only rank 0 reads and writes, since the state is the same on all ranks, once any shards are gathered."""

    def __init__(self, run_dir: Path, keep: int = 2) -> None:
        self.run_dir = run_dir
        self.folder = run_dir / "checkpoints"
        self.keep = keep
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._pending: Future[None] | None = None
        self._damaged: set[int] = set()

    def steps(self) -> list[int]:
        """Newest first."""
        matches = [re.fullmatch(r"step_(\d+)\.safetensors", path.name) for path in self.folder.glob("step_*")]
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def load_newest(self) -> Checkpoint | None:
        """The newest whole checkpoint, or None if there never was one. Collective."""
        checkpoint = on_rank0(self._open_newest)
        for name, tensor in checkpoint.state.items() if checkpoint else ():
            if isinstance(tensor, UnreadTensor):
                tensor.read = partial(_read_on_rank0, name, tensor.read)
        return checkpoint

    def _open_newest(self) -> Checkpoint | None:
        for step in self.steps():
            try:
                state, header = load_tensors(self._path(step), "checkpoint", lazily=True)
                return Checkpoint(self.run_dir, step, state, header["encoder"], header["metrics_lines"])
            except DamagedFile as error:
                self._damaged.add(step)
                warn(f"{error}; trying the checkpoint before it")
        if self.steps():
            raise InputError(f"every checkpoint in {self.folder} is damaged; restore one, or use a new run_dir")
        return None

    def load_initial(self) -> Checkpoint:
        """For `init_from`: the newest checkpoint, as the origin of another run's encoder. Collective."""
        checkpoint = self.load_newest()
        if checkpoint is None:
            raise InputError(f"init_from: {self.run_dir} has no checkpoint")
        if checkpoint.encoder is None:
            return checkpoint
        origin = f"the run {self.run_dir.absolute().name}, which began as: {public_origin(checkpoint.encoder)}"
        return replace(checkpoint, encoder=checkpoint.encoder | {"origin": origin})

    def newest_header(self) -> dict[str, Any]:
        """That of the newest checkpoint whose header can be read, or else empty. The tensors are not checked."""
        headers = (read_header(self._path(step)) for step in self.steps())
        return next(filter(None, headers), {})

    def save(self, step: int, state: Mapping[str, Tensor], **header: Any) -> None:
        """Blocks only for the copy to the host, or until the previous save has ended. Collective."""
        wholes = ((name, gather_whole(tensor)) for name, tensor in state.items())  # one at a time on the device
        if get_rank() != 0:
            for _ in wholes:
                pass
            return
        try:
            self.wait()
        except (OSError, InputError) as error:
            warn(f"a checkpoint was not saved, and the earlier ones are kept: {error}")
        layout = torch.contiguous_format  # that of the file, so that no second copy is needed
        copies = {name: tensor.detach().to("cpu", copy=True, memory_format=layout) for name, tensor in wholes}
        self._pending = self._writer.submit(self._write, step, copies, copy.deepcopy(header))

    def wait(self) -> None:
        """Return when the last save is on disk, or raise what went wrong with it."""
        pending = self._pending
        self._pending = None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        with suppress(OSError, InputError):  # It must not hide the error that ended the run.
            self.wait()
        self._writer.shutdown()

    def _write(self, step: int, state: dict[str, Tensor], header: dict[str, Any]) -> None:
        for name, tensor in state.items():
            # The extremes show it, and need no mask of the tensor's size.
            if tensor.is_floating_point() and tensor.numel() and not all(map(torch.isfinite, tensor.aminmax())):
                raise InputError(f"{name} is not finite at step {step}; try a lower optim.lr")
        self.folder.mkdir(exist_ok=True)
        # From a kill during a save. safetensors writes through a file named .tmpXXXXXX.
        for leftover in [*self.folder.glob(".step_*.partial"), *self.folder.glob(".tmp??????")]:
            with suppress(OSError):
                leftover.unlink()
        while self._damaged:
            self._set_aside(self._damaged.pop())
        with atomic(self._path(step)) as partial:
            save_tensors(partial, "checkpoint", state, header | {"step": step})
        for old in self.steps()[self.keep :]:
            self._path(old).unlink(missing_ok=True)

    def _set_aside(self, step: int) -> None:
        """Rename a damaged checkpoint. It is not deleted, since the fault may be a passing one of the file system."""
        path = self._path(step)
        names = (path.with_name(f"damaged-{number}_{path.name}") for number in itertools.count(1))
        with suppress(FileNotFoundError):
            path.rename(next(name for name in names if not name.exists()))

    def _path(self, step: int) -> Path:
        return self.folder / f"step_{step:08d}.safetensors"


def state_to_store(method: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A run's `state`, under names that do not depend on the version of its networks' library."""
    return to_saved_names(method, state, ["method.", *_optimizer_prefixes(state)])


def state_to_load(method: nn.Module, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The inverse of `state_to_store`. It already fills the tensors of `method`. Collective."""
    state = {name: tensor for name, tensor in stored.items() if not name.startswith("method.")}
    state = from_saved_names(method, state, _optimizer_prefixes(state))
    own = loadable_state(method, under_prefix("method.", stored))
    return state | with_prefix("method.", _read_into_place(method, own))


def _read_into_place(method: nn.Module, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy `stored` into the tensors of `method`, and return those, for its `load_state_dict` to check and finish."""
    # Extra state is no place: it is made anew for each call, and perhaps in another dtype than it was saved in.
    places = {name: tensor for name, tensor in method.state_dict().items() if not name.endswith("_extra_state")}
    state = {}
    for name, tensor in stored.items():
        fits = name in places and places[name].shape == tensor.shape
        state[name] = places[name].copy_(split_like(places[name], tensor)) if fits else tensor.contiguous()
    return state


def _read_on_rank0(name: str, read: Read | None, start: int, piece: Tensor) -> None:
    """A `Read` for all ranks, of which only rank 0 has `read`."""
    outcome: str | Exception = name
    try:
        if read is not None:
            read(start, piece)
    except (OSError, DamagedFile) as error:
        outcome = error
    outcome = broadcast_object(outcome)
    if isinstance(outcome, Exception):
        raise outcome
    assert outcome == name, "the ranks must load their tensors in the same order"
    broadcast(piece.view(torch.uint8), group=get_global_gloo_group())


def _optimizer_prefixes(state: Mapping[str, Tensor]) -> list[str]:
    """Such as `optimizer.exp_avg.`, which a parameter's name follows."""
    return sorted({match[0] for name in state if (match := re.match(r"optimizer\.\w+\.", name))})
