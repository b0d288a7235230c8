"""Seeds derived from the step and the rank, so that no generator state has to be stored."""

import numpy as np
import torch


def derive_seed(*coordinates: int) -> int:
    """An independent seed for each tuple such as (seed, step, rank)."""
    return int(np.random.SeedSequence([len(coordinates), *coordinates]).generate_state(1)[0])


def seed_torch(device: torch.device, *coordinates: int) -> None:
    """Seed the generators that dropout and initialisation draw from."""
    seed = derive_seed(*coordinates)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
