"""Spherical k-means beside faiss (CPU), flash-kmeans and flashlib (GPU), and the textbook form.

All start from the same centroids, and must agree after one iteration before they are timed.
"""

import argparse
import importlib.util
import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import measure
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from equipart.assign import nearest_centroid, spherical_kmeans

# Unit rows [N, D], a start [K, D] and a number of iterations, to centroids [K, D].
Kmeans = Callable[[Tensor, Tensor, int], Tensor]

SIZES = {
    "cpu": ["100000x128x1000", "1000000x128x1000"],
    "cuda": ["1281167x128x3000", "1000000x768x10000", "1000000x256x65536"],
}


def ours(feats: Tensor, start: Tensor, iterations: int) -> Tensor:
    return spherical_kmeans(feats, len(start), iterations, init=start)[0]


def with_faiss(feats: Tensor, start: Tensor, iterations: int) -> Tensor:
    # The OpenBLAS in faiss's wheel takes newer processors for a Pentium 4, and is then five times as slow.
    kernels = {"AVX512": "SkylakeX", "AVX2": "Haswell"}.get(torch.backends.cpu.get_cpu_capability())
    if kernels:
        os.environ["OPENBLAS_CORETYPE"] = kernels
    import faiss

    kmeans = faiss.Kmeans(
        feats.shape[1], len(start), niter=iterations, spherical=True, max_points_per_centroid=len(feats)
    )
    kmeans.train(feats.numpy(), init_centroids=start.numpy())
    kmeans.index.search(feats.numpy(), 1)  # Training alone gives no assignments.
    return torch.from_numpy(kmeans.centroids)


def with_flash_kmeans(metric: str, feats: Tensor, start: Tensor, iterations: int) -> Tensor:
    import flash_kmeans

    kmeans = getattr(flash_kmeans, f"batch_kmeans_{metric}")
    return kmeans(feats[None], len(start), max_iters=iterations, init_centroids=start[None].clone())[1][0]


def with_flashlib(metric: str, feats: Tensor, start: Tensor, iterations: int) -> Tensor:
    from flashlib.primitives.kmeans import flash_kmeans

    return flash_kmeans(feats, len(start), max_iters=iterations, init_centroids=start[None].clone(), metric=metric)[1]


def dense_labels(feats: Tensor, centroids: Tensor) -> Tensor:
    return (feats @ centroids.T).argmax(1)


def textbook(
    label: Callable[[Tensor, Tensor], Tensor], dtype: torch.dtype, feats: Tensor, start: Tensor, iterations: int
) -> Tensor:
    """The score matrix, in as few equal chunks as fit in memory, its argmax, and a scatter."""
    summands = feats.float()
    feats = feats.to(dtype)
    centroids = start.float()
    chunks = feats.chunk(1 + len(feats) * len(start) // (2**30 if feats.is_cuda else 2**27))
    for _ in range(iterations):
        labels = torch.cat([label(chunk, centroids.to(dtype)) for chunk in chunks])
        sums = torch.zeros_like(centroids).index_add_(0, labels, summands)
        centroids = torch.where(sums.any(1, keepdim=True), F.normalize(sums), centroids)
    return centroids


def contenders(device: torch.device, dim: int) -> dict[str, Kmeans]:
    compiled = torch.compile(dense_labels, dynamic=False)
    single = partial(textbook, dense_labels, torch.float32)
    peers: dict[str, Kmeans] = {"faiss": with_faiss}
    plain: dict[str, Kmeans] = {"textbook": single, "textbook, compiled": partial(textbook, compiled, torch.float32)}
    if device.type == "cuda":
        peers = {
            "flash_kmeans, Euclidean": partial(with_flash_kmeans, "Euclid"),
            "flashlib, Euclidean": partial(with_flashlib, "euclidean"),
        }
        if dim <= 512:  # Past that, their cosine forms have no tuned tiles, and try some 160 of them for each size.
            peers["flash_kmeans, cosine"] = partial(with_flash_kmeans, "Cosine")
            peers["flashlib, cosine"] = partial(with_flashlib, "cosine")
        plain = {
            "textbook, fp32": single,
            "textbook, fp16": partial(textbook, dense_labels, torch.float16),
            "textbook, fp16, compiled": partial(textbook, compiled, torch.float16),
        }
    for name in list(peers):
        if not importlib.util.find_spec(name.split(",")[0]):
            print(f"{name}: not installed")
            del peers[name]
    return {"equipart": ours, **peers, **plain}


def make_features(rows: int, dim: int, clusters: int, device: torch.device, grouped: bool = True) -> Tensor:
    """Unit rows `[N, D]`, in broad groups of several clusters each or in none; fp16 on a GPU, for the peers."""
    generator = torch.Generator(device).manual_seed(0)
    groups = torch.randn(max(1, clusters // 10), dim, generator=generator, device=device)
    feats = torch.randn(rows, dim, generator=generator, device=device)
    if grouped:
        feats += groups[torch.randint(len(groups), (rows,), generator=generator, device=device)]
    return F.normalize(feats).to(torch.float16 if device.type == "cuda" else torch.float32)


def benchmark(size: str, device: torch.device, options: argparse.Namespace) -> bool:
    """Print a table, and return whether every contender ran and agreed."""
    rows, dim, clusters = map(int, size.split("x"))
    if options.features:
        feats = F.normalize(torch.from_numpy(np.load(options.features, mmap_mode="r")[:rows, :dim].copy()).float())
        feats = feats.to(device, torch.float16 if device.type == "cuda" else torch.float32)
        rows, dim = feats.shape
    else:
        feats = make_features(rows, dim, clusters, device, not options.noise)
    start = feats[:clusters].clone()
    methods = {
        name: run for name, run in contenders(device, dim).items() if not any(word in name for word in options.skip)
    }

    is_complete = True
    expected = ours(feats, start, 1)
    for name, run in list(methods.items()):
        try:
            agreement = float(F.cosine_similarity(run(feats, start, 1).float(), expected).mean())
            if not agreement > 0.998:
                raise ValueError(f"after one iteration, its centroids' mean cosine to ours is {agreement}")
        except Exception as error:  # One peer's failure must not cost the others' figures.
            print(f"{name} is left out: {error!r}", flush=True)
            del methods[name]
            is_complete = False

    centroids = {}

    def fit(name: str) -> None:
        centroids[name] = methods[name](feats, start, options.iterations)

    results = measure.compare({name: partial(fit, name) for name in methods}, device, options.seconds)
    objectives = {name: f"{nearest_centroid(feats, found)[1].mean():.5f}" for name, found in centroids.items()}
    floor = measure.floor_seconds(
        device,
        operations=2 * rows * dim * clusters * options.iterations,
        bytes_moved=feats.nbytes * options.iterations,
    )
    title = f"{rows:,} x {dim}, K {clusters:,}, {options.iterations} iterations"
    measure.print_comparison(title, results, floor, objectives, "mean cosine")
    return is_complete


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", metavar="ROWSxDIMxK", help="by default, those in docs/measurements.md")
    parser.add_argument("--device", type=torch.device, default=measure.default_device())
    parser.add_argument("--iterations", type=int, default=10)
    parser.add_argument("--noise", action="store_true", help="rows without groups, where no centroid can be skipped")
    parser.add_argument("--features", type=Path, help="take the rows from this .npy file; see embed_patches.py")
    parser.add_argument("--seconds", type=float, help="time each contender for this long (CPU 10, GPU 1), or once")
    parser.add_argument("--skip", nargs="+", default=[], metavar="WORD", help="leave out contenders with these words")
    options = parser.parse_args()
    if options.seconds is None:
        options.seconds = 1 if options.device.type == "cuda" else 10
    warnings.filterwarnings("ignore", "only .* clusters are occupied")
    print(measure.describe(options.device))
    are_complete = [benchmark(size, options.device, options) for size in options.sizes or SIZES[options.device.type]]
    if not all(are_complete):
        raise SystemExit("a contender failed or disagreed")


if __name__ == "__main__":
    main()
