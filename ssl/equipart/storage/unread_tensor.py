"""A stored tensor that is read only where it is used, so that `load_state_dict` needs no room for a whole state."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

Read = Callable[[int, Tensor], None]  # fills a CPU tensor [N] with the elements from that position on

_PIECE_BYTES = 2**22
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__),
}


class UnreadTensor(Tensor):
    """It has a shape and a dtype. Any other use reads it anew, and `place.copy_(tensor)` does so piece by piece."""

    read: Read | None  # It does not survive pickling.

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, read: Read | None = None) -> Self:
        self = torch.empty(shape, dtype=dtype, device="meta").as_subclass(cls)
        self.read = read
        return self

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return UnreadTensor, (self.shape, self.dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _NEED_NO_VALUES:
            return super().__torch_function__(function, (cls,), args, kwargs)
        if function is Tensor.copy_ and isinstance(args[-1], cls):
            place, source = args
            if place.shape == source.shape and place.is_contiguous():
                return source._read_into(place)
        return function(*_read_all(args), **{name: _read_all(value) for name, value in (kwargs or {}).items()})

    def pieces(self) -> Iterator[Tensor]:
        """The flattened tensor, in parts. Each overwrites the last, since new ones would fragment the heap."""
        assert self.read is not None
        count, step = self.numel(), _PIECE_BYTES // self.dtype.itemsize
        buffer = torch.empty(min(count, step), dtype=self.dtype)
        for start in range(0, count, step):
            self.read(start, piece := buffer[: count - start])
            yield piece

    def _read_into(self, place: Tensor) -> Tensor:
        rest = place.view(-1)
        for piece in self.pieces():
            rest[: len(piece)].copy_(piece)
            rest = rest[len(piece) :]
        return place


def _read_all(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_read_all, value))
    return value._read_into(torch.empty(value.shape, dtype=value.dtype)) if isinstance(value, UnreadTensor) else value
