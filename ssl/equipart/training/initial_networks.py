"""`init_from`: starting a new run from the networks of an earlier one."""

from pathlib import Path

from equipart.common.tensor_file import under_prefix
from equipart.distributed import on_rank0
from equipart.errors import InputError
from equipart.methods import FeatureBank, Method, Queue
from equipart.models.saved_names import loadable_state
from equipart.training.checkpoints import Checkpoint, Checkpoints


def load_initial(run_dir: Path) -> Checkpoint:
    """The run's newest checkpoint, with the method's state alone. Collective."""

    def load() -> Checkpoint:
        checkpoint = Checkpoints(run_dir).load_newest()
        if checkpoint is None:
            raise InputError(f"init_from: {run_dir} has no checkpoint")
        state = {name: tensor for name, tensor in checkpoint.state.items() if name.startswith("method.")}
        origin = {"origin": f"the run {run_dir.absolute().name}"}
        return Checkpoint(checkpoint.step, state, checkpoint.encoder and checkpoint.encoder | origin)

    return on_rank0(load)


def copy_networks(method: Method, initial: Checkpoint, run_dir: str) -> None:
    """Load all networks, prototypes and teachers. Queues, banks and pseudo-labels belong to the earlier images."""
    stored = loadable_state(method, under_prefix("method.", initial.state))
    memories = [f"{name}." for name, part in method.named_modules() if isinstance(part, FeatureBank | Queue)]
    own_buffers = dict(method.named_buffers(recurse=False))
    state = {}
    for name, tensor in method.state_dict().items():
        fits = name in stored and stored[name].shape == tensor.shape
        if name.startswith(tuple(memories)):
            continue
        if name in own_buffers and not (fits and tensor.is_floating_point()):
            continue
        if not fits:
            found = "is missing"
            if name in stored:
                found = f"has the shape {list(stored[name].shape)}, not {list(tensor.shape)}"
            raise InputError(
                f"init_from: {run_dir} has other networks: its {name} {found}. "
                f"To start from its encoder alone, use encoder.weights={run_dir}"
            )
        state[name] = stored[name]
    method.load_state_dict(state, strict=False)
