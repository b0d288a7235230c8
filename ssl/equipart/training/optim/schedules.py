"""How a run's steps, epochs and schedules relate."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    num_images: int
    batch_size: int
    epochs: int
    drop_last: bool

    @property
    def steps_per_epoch(self) -> int:
        """A remainder of one image is always left out: there is nothing to balance or to normalise it against."""
        full, remainder = divmod(self.num_images, self.batch_size)
        keeps_remainder = remainder > 1 and not self.drop_last
        return full + 1 if keeps_remainder else full

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def epoch(self, step: int) -> float:
        """Fractional epoch at zero-based `step`."""
        return step / self.steps_per_epoch

    def value(
        self,
        step: int,
        first: float,
        last: float,
        *,
        decay: str = "cosine",
        warmup_epochs: float = 0.0,
        start: float = 0.0,
    ) -> float:
        """Value at zero-based `step`: linear warm-up from `start` to `first`, then `decay` to `last`."""
        warmup = round(warmup_epochs * self.steps_per_epoch)
        if step < warmup:
            return start + (first - start) * (step + 1) / warmup
        if decay == "constant":
            return first
        if decay == "linear":
            return first + (last - first) * (step - warmup) / (self.steps - warmup)
        angle = math.pi * (step - warmup) / (self.steps - warmup)
        return last + (first - last) * (1 + math.cos(angle)) / 2
