"""The memory that each rank keeps between steps, with and without `parallel.shard`. Start it with torchrun.

Arguments are further overrides. The default is DINOv2 with ViT-B/16 and AdamW, on a few made-up images.
"""

import gc
import sys
from collections.abc import Iterable

import measure
import numpy as np
import torch

from equipart.distributed import destroy_process_group, get_rank, get_world_size, initialize
from equipart.distributed.shards import local_part
from equipart.training import compose_settings
from equipart.training.run import Run
from equipart.training.step import Trainer
from equipart_data import ArrayImages, Source, Split

# The folder is never opened, since the images are passed in.
DEFAULTS = ["experiment=imagenet_dinov2", "encoder.name=timm:vit_base_patch16_224", "data.root=.", "clusters=2"]


def mebibytes(tensors: Iterable[torch.Tensor]) -> float:
    """Of the storages behind this rank's parts, so that a view of a whole tensor counts as the whole."""
    storages = [local_part(tensor).untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) / 2**20


def kept_after_a_step(overrides: list[str], device: torch.device) -> list[float]:
    """The MiB of weights and of the optimiser's state, on the rank that has most."""
    num_images = get_world_size()
    images = np.random.default_rng(0).integers(0, 256, (num_images, 224, 224, 3), np.uint8)
    settings = compose_settings([*DEFAULTS, f"train.batch_size={num_images}", "train.workers=0", *overrides])
    with Run(settings, Source({"train": Split(ArrayImages(images))}), device) as run:
        Trainer(run).train_step(0, next(run.batches.from_step(0)))
        kept = [mebibytes(run.method.parameters()), mebibytes(run.optimizer.state_dict().values())]
    largest = torch.tensor(kept, device=device)
    torch.distributed.all_reduce(largest, torch.distributed.ReduceOp.MAX)
    return largest.tolist()


def main() -> None:
    device = initialize()
    if get_world_size() < 2:
        sys.exit("start it with torchrun, on two ranks or more")
    results = {}
    for setting in ("parallel.shard=false", "parallel.shard=true"):
        results[setting] = kept_after_a_step([*sys.argv[1:], setting], device)
        gc.collect()
    whole = sum(results["parallel.shard=false"])
    rows = [[name, *(f"{size:,.0f}" for size in kept), f"{sum(kept) / whole:.2f}"] for name, kept in results.items()]
    if get_rank() == 0:
        title = f"MiB on each of {get_world_size()} ranks; {measure.describe(device)}"
        measure.print_table(title, ["", "weights", "optimiser", "fraction"], rows)
    destroy_process_group()


if __name__ == "__main__":
    main()
