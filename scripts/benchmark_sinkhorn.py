"""Sinkhorn beside lightly's, and Sinkhorn with the swapped-prediction loss and its gradients beside the textbook form.

Each result's error against the textbook form in float64 is printed, and a large one of equipart's ends the script.
"""

import argparse
import importlib.util
from collections.abc import Callable, Sequence
from functools import partial

import measure
import torch
from torch import Tensor
from torch.nn import functional as F

from equipart.assign import Codes, sinkhorn, sinkhorn_potentials, swapped_prediction_loss
from equipart.common.allocator import keep_freed_memory

EPS = 0.05
ITERATIONS = 3
TEMPERATURE = 0.1
TARGET_VIEWS = 2
MATRIX_SIZES = {"cpu": "4000x3000", "cuda": "8192x65536"}
LOSS_SIZES = {"cpu": "8x256x128x3000", "cuda": "10x1024x256x65536"}

Jobs = dict[str, Callable[[], Sequence[Tensor]]]


def textbook_sinkhorn(scores: Tensor) -> Tensor:
    """`[..., N, K]` to codes of the same shape."""
    codes = (scores / EPS).exp()
    for _ in range(ITERATIONS):
        codes = codes / codes.sum(-2, keepdim=True)
        codes = codes / codes.sum(-1, keepdim=True)
    return codes


def textbook_loss(views: Tensor, prototypes: Tensor, product_dtype: torch.dtype) -> Tensor:
    """The mean loss of `views [V, B, D]`, with all pairs of views summed at once."""
    scores = (views.to(product_dtype) @ prototypes.to(product_dtype).T).to(views.dtype)
    codes = textbook_sinkhorn(scores[:TARGET_VIEWS].detach())
    predictions = (scores / TEMPERATURE).log_softmax(-1)
    own_views = (codes * predictions[:TARGET_VIEWS]).sum((0, 2))
    all_pairs = (codes.sum(0) * predictions.sum(0)).sum(1)
    return (own_views - all_pairs).mean() / (TARGET_VIEWS * (len(views) - 1))


def our_loss(views: Tensor, prototypes: Tensor) -> Tensor:
    targets = views[:TARGET_VIEWS]
    codes = Codes(targets, prototypes, sinkhorn_potentials(targets, prototypes, EPS, ITERATIONS), EPS)
    return swapped_prediction_loss(views, prototypes, codes, TEMPERATURE).mean()


def with_gradients(loss_of: Callable[[Tensor, Tensor], Tensor], *inputs: Tensor) -> Sequence[Tensor]:
    inputs = tuple(tensor.detach().requires_grad_() for tensor in inputs)
    loss = loss_of(*inputs)
    return loss.detach(), *torch.autograd.grad(loss, inputs)


def unit_vectors(device: torch.device, *shape: int) -> Tensor:
    return F.normalize(torch.randn(shape, device=device), dim=-1)


def check_and_time(title: str, jobs: Jobs, exact: Sequence[Tensor], floor: float, options: argparse.Namespace) -> None:
    jobs = {name: job for name, job in jobs.items() if not any(word in name for word in options.skip)}
    errors = {}
    for name, job in jobs.items():
        error = max(float((found - right).norm() / right.norm()) for found, right in zip(job(), exact, strict=True))
        if name == "equipart" and not error < 3e-3:
            raise SystemExit(f"equipart disagrees with float64: the relative error is {error}")
        errors[name] = f"{error:.0e}"
    measure.print_comparison(title, measure.compare(jobs, options.device, options.seconds), floor, errors, "error")


def benchmark_matrix(size: str, options: argparse.Namespace) -> None:
    rows, clusters = map(int, size.split("x"))
    scores = unit_vectors(options.device, rows, 128) @ unit_vectors(options.device, clusters, 128).T
    jobs: Jobs = {"equipart": lambda: [sinkhorn(scores, EPS, ITERATIONS)]}
    if importlib.util.find_spec("lightly"):
        from lightly.loss import swav_loss

        jobs["lightly"] = lambda: [swav_loss.sinkhorn(scores, ITERATIONS, EPS)]
    else:
        print("lightly: not installed")
    compiled = torch.compile(textbook_sinkhorn, dynamic=False)
    jobs |= {"textbook": lambda: [textbook_sinkhorn(scores)], "textbook, compiled": lambda: [compiled(scores)]}
    # Each iteration needs the sums of the one before, so it reads the matrix; then the codes are read and written.
    floor = measure.floor_seconds(options.device, bytes_moved=(ITERATIONS + 2) * scores.nbytes)
    exact = [textbook_sinkhorn(scores.double()).float()]
    check_and_time(f"Sinkhorn, {rows:,} x {clusters:,}", jobs, exact, floor, options)


def benchmark_loss(size: str, options: argparse.Namespace) -> None:
    views, rows, dim, clusters = map(int, size.split("x"))
    inputs = unit_vectors(options.device, views, rows, dim), unit_vectors(options.device, clusters, dim)
    losses: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"equipart": our_loss}
    products = {"fp32": torch.float32}
    if options.device.type == "cuda":
        torch.set_float32_matmul_precision("high")
        products = {"tf32": torch.float32, "bf16": torch.bfloat16}
    for name, dtype in products.items():
        losses[f"textbook, {name}"] = partial(textbook_loss, product_dtype=dtype)
        losses[f"textbook, {name}, compiled"] = partial(
            torch.compile(textbook_loss, dynamic=False), product_dtype=dtype
        )
    jobs: Jobs = {name: partial(with_gradients, loss_of, *inputs) for name, loss_of in losses.items()}
    exact = with_gradients(partial(textbook_loss, product_dtype=torch.float64), *(part.double() for part in inputs))
    floor = measure.floor_seconds(options.device, operations=3 * 2 * views * rows * dim * clusters)
    title = f"Sinkhorn, loss and backward, {views} views of {rows:,} x {dim}, K {clusters:,}"
    check_and_time(title, jobs, exact, floor, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matrix", nargs="+", default=[], metavar="ROWSxK", help="sizes for Sinkhorn alone")
    parser.add_argument("--loss", nargs="+", default=[], metavar="VIEWSxROWSxDIMxK", help="sizes for the loss")
    parser.add_argument("--device", type=torch.device, default=measure.default_device())
    parser.add_argument("--seconds", type=float, default=1, help="time each contender for this long")
    parser.add_argument("--skip", nargs="+", default=[], metavar="WORD", help="leave out contenders with these words")
    options = parser.parse_args()
    if not options.matrix and not options.loss:
        options.matrix = [MATRIX_SIZES[options.device.type]]
        options.loss = [LOSS_SIZES[options.device.type]]
    keep_freed_memory()
    torch.manual_seed(0)
    print(measure.describe(options.device))
    for size in options.matrix:
        benchmark_matrix(size, options)
    for size in options.loss:
        benchmark_loss(size, options)


if __name__ == "__main__":
    main()
