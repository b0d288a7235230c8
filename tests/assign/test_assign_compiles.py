"""Every kernel builds for a GPU, with the arguments that its launcher really passes, and fits in shared memory."""

import pytest
import torch

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402
from triton.runtime.jit import JITFunction, mangle_type  # noqa: E402

from equipart.assign.kernels import (  # noqa: E402
    kmeans,
    matrix,
    products,
    tiles,
)

pytestmark = pytest.mark.slow

SHARED_BYTES = {90: 227 * 1024, 86: 99 * 1024}


def build(kernel, capability, *args, **options):
    values = dict(zip(kernel.arg_names, args, strict=False))
    values |= {name: options.pop(name) for name in kernel.arg_names if name in options}
    constants = {p.name: values[p.name] for p in kernel.params if p.is_constexpr or values[p.name] is None}
    signature = {name: "constexpr" if name in constants else mangle_type(values[name]) for name in kernel.arg_names}
    aligned = {
        (place,): [["tt.divisibility", 16]]
        for place, (name, kind) in enumerate(signature.items())
        if kind.startswith("*") or (kind == "i32" and values[name] % 16 == 0)
    }
    return triton.compile(ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32), options)


@pytest.fixture
def built(capability, monkeypatch):
    """Launches compile their kernel into this list instead of running it."""
    kernels = []

    def compile_only(kernel, *args, grid, warmup, **options):
        kernels.append(build(kernel, capability, *args, **options))

    monkeypatch.setattr(JITFunction, "run", compile_only)
    monkeypatch.setattr(tiles, "_hardware", lambda device: (capability // 10, 4))
    return kernels


def halves(*shape):
    return tiles.to_halves(torch.zeros(shape))


def check_products(kernels, count, capability):
    assert len(kernels) == count
    for kernel in kernels:
        assert kernel.metadata.shared <= SHARED_BYTES[capability]
        assert ("wgmma" if capability == 90 else "mma.sync") in kernel.asm["ptx"]


@pytest.mark.parametrize(("capability", "dim"), [(90, 64), (90, 128), (90, 256), (90, 768), (86, 128), (86, 768)])
def test_nearest(built, capability, dim):
    kmeans.nearest(halves(16, dim), halves(256, dim))
    check_products(built, 1, capability)


@pytest.mark.parametrize(("capability", "dim"), [(90, 128), (90, 256), (86, 256)])
def test_softmaxes(built, capability, dim):
    rows, prototypes, vector = halves(2, 16, dim), halves(16, dim), torch.zeros(2, 16)
    products.log_normalisers(rows, prototypes, vector, 10.0)
    products.softmax_means(rows, prototypes, None, vector, 10.0)
    products.softmax_means(rows, prototypes, prototypes, vector, 10.0)
    products.spread(rows, prototypes, None, vector, 10.0, vector)
    products.spread(rows, prototypes, vector, vector, 10.0, rows.float())
    check_products(built, 5, capability)


@pytest.mark.parametrize("capability", [90])
def test_memory_bound_kernels(built):
    kmeans.normalise(torch.zeros(16, 128, dtype=torch.bfloat16), halves(16, 128), torch.zeros(16))
    kmeans.add_members(halves(16, 128), torch.zeros(16, dtype=torch.long), torch.zeros(4, 128, dtype=torch.float64))
    problem = matrix.FusedDenseScores(torch.zeros(16, 1024, dtype=torch.bfloat16), torch.zeros(1024), 0.05)
    problem.log_mass(None)
    problem.log_mass(torch.zeros(1024))
    problem.codes(torch.zeros(1024))
    assert len(built) == 6
    assert all(".v4." in kernel.asm["ptx"] for kernel in built), "memory is not accessed 16 bytes at a time"
