"""How a run's steps, epochs and schedules relate."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Timeline:
    num_images: int
    batch_size: int
    epochs: int
    drop_last: bool

    @property
    def steps_per_epoch(self) -> int:
        """A remainder of one image is always left out: there is nothing to balance or to normalise it against."""
        full, remainder = divmod(self.num_images, self.batch_size)
        return full + (remainder > 1 and not self.drop_last)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def epoch(self, step: int) -> float:
        """Epochs gone by, with their fraction, after `step` steps."""
        return step / self.steps_per_epoch

    def cosine(self, step: int, first: float, last: float, warmup_epochs: float = 0.0) -> float:
        """The value for the step that follows `step` steps: up to `first` in a line, then along a cosine to `last`."""
        warmup = round(warmup_epochs * self.steps_per_epoch)
        if step < warmup:
            return first * (step + 1) / warmup
        return last + (first - last) * (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2
