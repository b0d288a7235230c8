"""A step's kernel launches on the simulated device, as `scripts/benchmark_launches.py` counts them."""

import pytest
import torch

from equipart.distributed import get_rank
from simulated_device import simulated_device
from simulated_device.parts import CASES, step_parts

# Ten layers, so that a launch for each layer or weight would show.
NARROW = "encoder=tiny", f"encoder.widths={[4] * 10}", f"encoder.strides={[2, 2] + [1] * 8}", "method.hidden_dim=16"
PARTS = "views", "networks", "batch norm", "loss", "optimiser", "EMA, banks", "logging", "other"
# A few above the counts, which may differ between versions of torch.
LIMITS = {
    "cifar10_fast": (100, 145, 38, 110, 12, 15, 30, 20),
    "muon": (100, 102, 24, 118, 92, 5, 30, 18),
    "resnet50": (255, 155, 64, 72, 25, 5, 30, 18),
}


def launches(folder, *overrides):
    folder = folder / str(get_rank())
    folder.mkdir()
    with simulated_device() as device:
        [step] = step_parts([*overrides, *NARROW, "train.workers=0"], folder, device, 1)
    return {name: part.operations.total() for name, part in step.items()}


@pytest.mark.parametrize("case", CASES)
def test_no_part_of_a_step_launches_more_than_it_did(tmp_path, case):
    counts = launches(tmp_path, *CASES[case])
    limits = dict(zip(PARTS, LIMITS[case], strict=True))
    assert counts.keys() == limits.keys()
    assert {name: count for name, count in counts.items() if not 0 < count <= limits[name]} == {}


@pytest.mark.slow
def test_global_batch_norm_takes_ten_launches_and_ddp_one_for_a_weight(ranks, tmp_path):
    """There are 11 layers of batch norm, and 36 weights."""
    for counts in ranks(2).run(launches, tmp_path, "preset=small", "optim.name=sgd"):
        assert counts["batch norm"] == 11 * 10
        assert counts["other"] <= 36 + 22


def test_a_foreach_operation_on_unlike_tensors_counts_once_for_each():
    with simulated_device() as device:
        tensors = list(torch.ones(3, 4, 2, device="cuda"))
        counts = []
        for others in (tensors, [tensor[0, 0] for tensor in tensors], [tensor.T.contiguous().T for tensor in tensors]):
            device.reset()
            torch._foreach_mul(tensors, others)
            counts.append(device.operations.total())
        device.reset()
        torch._foreach_neg([tensor[:, 0] for tensor in tensors])
    assert [*counts, device.operations.total()] == [1, 3, 3, 3]
