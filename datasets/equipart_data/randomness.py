"""Counter-based random numbers. Each draw is a hash of its key and counter, so there is no state and no draw order.

The hash is the output function of SplitMix64 (Steele, Lea and Flood 2014).
"""

import math

import numpy as np

# Independent streams.
ORDER_STREAM = 1
VIEW_STREAM = 2
BLOCK_STREAM = 3
METHOD_STREAM = 4

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
MULTIPLIER_1 = np.uint64(0xBF58476D1CE4E5B9)
MULTIPLIER_2 = np.uint64(0x94D049BB133111EB)
_DRAWS_PER_WORD = 4  # 16 bits per draw are enough for an augmentation's strength.


def derive_keys(keys: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """A new uint64 key for each broadcast pair. For one key, distinct counters give distinct results."""
    mixed = keys + (counters.astype(np.uint64) + 1) * GOLDEN_GAMMA
    mixed ^= mixed >> 30
    mixed *= MULTIPLIER_1
    mixed ^= mixed >> 27
    mixed *= MULTIPLIER_2
    mixed ^= mixed >> 31
    return mixed


def sample_keys(stream: int, seed: int, epoch: int, indices: np.ndarray) -> np.ndarray:
    """One uint64 key per sample, `[N]`, for the sample `indices` `[N]`."""
    key = np.array([stream], dtype=np.uint64)
    for counter in (seed, epoch):
        key = derive_keys(key, np.array([int(counter) % 2**64], dtype=np.uint64))
    return derive_keys(key, indices)


def uniform(keys: np.ndarray, substream: int, count: int) -> np.ndarray:
    """Uniform float64 draws in (0, 1), `[count, N]`, for `keys` `[N]`. Substreams are independent."""
    num_words = math.ceil(count / _DRAWS_PER_WORD)
    first_counter = substream << 32
    words = derive_keys(keys, np.arange(first_counter, first_counter + num_words)[:, None])
    draws = words.astype("<u8", copy=False).view("<u2")
    draws = draws.reshape(num_words, len(keys), _DRAWS_PER_WORD).transpose(0, 2, 1)
    values = draws.astype(np.float64, order="C").reshape(num_words * _DRAWS_PER_WORD, len(keys))[:count]
    values += 0.5
    values *= 2.0**-16
    return values
