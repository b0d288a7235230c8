"""Compare a sharded bottleneck or ResNet-50 with the unsharded one: differences, time and memory of each rank.

    python scripts/benchmark_spatial.py
    python scripts/benchmark_spatial.py --model resnet50 --shape 1 3 1024 1024

It starts its own ranks, unless torchrun or srun has.
"""

import argparse
import copy
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import get_args

import torch
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck, resnet50
from torchvision.ops import FrozenBatchNorm2d

from equipart import distributed
from equipart.distributed.startup.rendezvous import read_rank_info
from equipart.launch.processes import Hosts, run_ranks
from equipart.spatial import convert_layers, convert_network, halo_exchanger, sum_gradients
from equipart.spatial.geometry import even_heights
from equipart.spatial.layers import Schedule
from equipart.spatial.rank_layout import ExchangerName

DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LINE = "{:<34} {:>8} {:>10} {:>11} {:>4}  {:<18} {:<18} {}"
Step = Callable[[], tuple[Tensor, Tensor]]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=["bottleneck", "resnet50"], default="bottleneck")
    parser.add_argument("--shape", type=int, nargs=4, metavar=("B", "C", "H", "W"), help="default: 1 64 200 336")
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--dtype", choices=DTYPES, help="default: fp16 on a GPU, fp32 on a CPU")
    parser.add_argument("--layout", choices=["channels_last", "contiguous"], default="channels_last")
    parser.add_argument("--exchangers", nargs="+", choices=get_args(ExchangerName), default=get_args(ExchangerName))
    parser.add_argument("--frozen", action="store_true", help="freeze batch norm")
    parser.add_argument("--graph", action="store_true", help="replay CUDA graphs; over gloo: --frozen and peer_memory")
    parser.add_argument("--repeats", type=int, default=10)
    arguments = parser.parse_args()
    if arguments.shape is None:
        channels = 64 if arguments.model == "bottleneck" else 3
        arguments.shape = [1, channels, 200, 336]
    return arguments


def make_step(model: nn.Module, input: Tensor, upstream: Tensor, *extra_inputs: object) -> Step:
    """Forward and backward. The step returns the output, shaped like `upstream`, and the gradient of `input`."""
    input = input.clone().requires_grad_()

    def step() -> tuple[Tensor, Tensor]:
        model.zero_grad()
        input.grad = None
        output = model(input, *extra_inputs)
        output.backward(upstream)
        assert input.grad is not None
        return output.detach(), input.grad

    return step


def capture_graph(step: Step) -> Step:
    """Capture `step` in a CUDA graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()

    def replay() -> tuple[Tensor, Tensor]:
        graph.replay()
        return result

    return replay


def measure_saved_mib(step: Step, model: nn.Module) -> float:
    """The MiB that autograd saves for backward, without the weights."""
    sizes = {}

    def record(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        step()
    weights = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}
    return sum(size for address, size in sizes.items() if address not in weights) / 2**20


def measure(step: Step, model: nn.Module, arguments: argparse.Namespace) -> tuple[list[str], Tensor, Tensor]:
    """Returns the costs as text (median ms, saved MiB, peak GPU MiB), and the last output and input gradient."""
    on_gpu = next(model.parameters()).is_cuda
    synchronize = torch.cuda.synchronize if on_gpu else lambda: None
    saved = measure_saved_mib(step, model)
    peak = "-"
    if on_gpu:
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        peak = f"{(torch.cuda.max_memory_allocated() - before) / 2**20:.1f}"
    if arguments.graph:
        step = capture_graph(step)
    times = []
    for _ in range(arguments.repeats):
        synchronize()
        start = time.perf_counter()
        output, gradient = step()
        synchronize()
        times.append(time.perf_counter() - start)
    costs = [f"{statistics.median(times) * 1e3:.2f}", f"{saved:.1f}", peak]
    return costs, output, gradient


def weight_gradients(model: nn.Module) -> Tensor:
    """All parameter gradients as one flat tensor."""
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])


def relative_difference(actual: Tensor, expected: Tensor) -> str:
    """The relative L2 error, over the shards of all ranks."""
    squares = {"error": (actual.double() - expected.double()).square().sum(), "size": expected.double().square().sum()}
    totals = distributed.reduce_dict(squares, reduction="sum")
    return f"{(totals['error'] / totals['size']).sqrt():.1e}"


def count_nans(*tensors: Tensor) -> int:
    return sum(int(tensor.isnan().sum()) for tensor in tensors)


def report(name: str, differences: list[str], nans: int, costs: list[list[str]]) -> None:
    by_rank = [" ".join(column) for column in zip(*costs, strict=True)]
    distributed.print_if_rank0(LINE.format(name, *differences, nans, *by_rank), flush=True)


def main(arguments: argparse.Namespace) -> None:
    device = distributed.initialize()
    rank = distributed.get_rank()
    shards = distributed.get_world_size()
    default_dtype = "fp16" if device.type == "cuda" else "fp32"
    dtype = DTYPES[arguments.dtype or default_dtype]
    layout = torch.channels_last if arguments.layout == "channels_last" else torch.contiguous_format
    is_block = arguments.model == "bottleneck"
    norm = FrozenBatchNorm2d if arguments.frozen else nn.BatchNorm2d
    _, channels, height, _ = arguments.shape

    torch.manual_seed(0)
    whole = Bottleneck(channels, channels // 4, norm_layer=norm) if is_block else resnet50(norm_layer=norm)
    whole = whole.to(device, dtype, memory_format=layout)
    images = torch.randn(arguments.shape).to(device, dtype, memory_format=layout)
    with torch.no_grad():
        upstream = torch.randn_like(whole(images)) / 64  # Small enough for sums over all pixels in fp16.

    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    backend = torch.distributed.get_backend()
    distributed.print_if_rank0(
        f"{arguments.model} on {arguments.shape}, {dtype}, {shards} ranks, {backend}, {hardware}"
    )
    headings = "output", "input grad", "weight grad", "NaN", "ms by rank", "saved MiB by rank", "peak GPU MiB by rank"
    distributed.print_if_rank0(LINE.format("", *headings))
    for turn in range(shards):  # One at a time, in case the ranks share a device.
        if turn == rank:
            costs, expected, expected_gradient = measure(make_step(whole, images, upstream), whole, arguments)
        distributed.barrier(distributed.get_global_gloo_group())
    report("unsharded", ["-"] * 3, count_nans(expected, expected_gradient), [costs])

    strip = (slice(None), slice(None), distributed.share(height, rank, shards))
    convert = convert_layers if is_block else convert_network
    for name in arguments.exchangers:
        exchanger = halo_exchanger(name)
        for schedule in get_args(Schedule):
            model = convert(copy.deepcopy(whole), exchanger, schedule=schedule)
            if is_block:
                step = make_step(model, images[strip], upstream[strip].clone(), even_heights(height, shards))
            else:
                step = make_step(model, images, upstream / shards)
            costs, output, gradient = measure(step, model, arguments)
            sum_gradients(model)
            pairs = [
                (output, expected[strip] if is_block else expected),
                (gradient if is_block else gradient[strip], expected_gradient[strip]),
                (weight_gradients(model), weight_gradients(whole)),
            ]
            local_nans = count_nans(*(actual for actual, _ in pairs))
            nans = sum(distributed.generalized_all_gather(local_nans))
            differences = [relative_difference(*pair) for pair in pairs]
            label = f"{name}, {schedule}"
            if name == "no_communication":
                label += " (wrong)"
            report(label, differences, nans, distributed.generalized_all_gather(costs))
    distributed.destroy_process_group()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "the no_communication exchanger")
    parsed = parse_arguments()
    if read_rank_info() is None:
        sys.exit(run_ranks([sys.executable, *sys.argv], Hosts.alone(parsed.shards), grace=3))
    main(parsed)
