"""Made-up rows for the tests of k-means."""

import torch
from torch.nn import functional as F
from torch.testing import assert_close


def normal(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def planted(sizes, dim, noise, seed=0):
    centres = F.normalize(normal(len(sizes), dim, seed=seed))
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return centres[labels] + noise * normal(len(labels), dim, seed=seed + 100), centres


def assert_equal(found, expected):
    assert_close(found, expected, atol=0, rtol=0)
