"""Hooks that have two names, either of which a subclass may override."""


def sync_aliases(cls: type, first: str, second: str) -> None:
    """Bind both names on `cls` to whichever of them is overridden nearest in its MRO. Call from `__init_subclass__`.

    An alias that only forwarded to the other name would miss overrides of itself, or recurse through `super()`.
    """
    for base in cls.__mro__:
        overrides = [vars(base)[name] for name in (first, second) if name in vars(base)]
        if len(overrides) == 1:
            setattr(cls, first, overrides[0])
            setattr(cls, second, overrides[0])
        if overrides:
            return
