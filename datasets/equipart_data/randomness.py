"""Counter-based random numbers: a draw is a hash of what it is for, so it needs no state and no order.

The hash is the output function of SplitMix64 (Steele, Lea and Flood 2014).
"""

import numpy as np

ORDER, VIEWS = 1, 2  # Independent streams.

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_PER_WORD = 4  # 16 bits are plenty for an augmentation's strength.


def derive(keys: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """New uint64 keys, one for each broadcast pair. For one key, different counters give different results."""
    mixed = keys + (counters.astype(np.uint64) + 1) * _GOLDEN
    for shift, multiplier in zip((30, 27), _MULTIPLIERS, strict=True):
        mixed ^= mixed >> shift
        mixed *= multiplier
    mixed ^= mixed >> 31
    return mixed


def sample_keys(stream: int, seed: int, epoch: int, indices: np.ndarray) -> np.ndarray:
    """uint64 `[samples]`, for `indices` `[samples]`."""
    key = np.array([stream], dtype=np.uint64)
    for counter in (seed, epoch):
        key = derive(key, np.array([int(counter) % 2**64], dtype=np.uint64))
    return derive(key, indices)


def uniform(keys: np.ndarray, topic: int, count: int) -> np.ndarray:
    """float64 `[count, keys]` strictly between 0 and 1. Each `topic` has its own numbers."""
    words = -(-count // _PER_WORD)
    bits = derive(keys, np.arange(topic << 32, (topic << 32) + words)[:, None])
    parts = bits.astype("<u8", copy=False).view("<u2").reshape(words, len(keys), _PER_WORD).transpose(0, 2, 1)
    values = parts.astype(np.float64, order="C").reshape(words * _PER_WORD, len(keys))[:count]
    values += 0.5
    values *= 2.0**-16
    return values
