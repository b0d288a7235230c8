"""The simulated device catches planted faults, and passes what CUDA passes."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from simulated_device import simulated_device

FAULTS = {
    "sum": lambda x: x + torch.ones(4),
    "sum in inference mode": torch.inference_mode()(lambda x: x + torch.ones(4)),
    "a factory without a device": lambda x: x[torch.arange(4) < x],
    "a layer left behind": lambda x: nn.Linear(4, 4)(x),
    "from NumPy": lambda x: torch.cat([x, torch.from_numpy(np.ones(4, np.float32))]),
    "into a host scalar": lambda x: torch.zeros(()).add_(x.sum()),
    "host tensor, device indices": lambda x: torch.ones(4)[x.long()],
    "index_select": lambda x: x.index_select(0, torch.tensor([1])),
    "host values": lambda x: x.index_put_([x.long()], torch.ones(4)),
    "to NumPy": lambda x: np.asarray(x),
    "host generator": lambda x: torch.rand(4, device=x.device, generator=torch.Generator()),
    "device generator": lambda x: torch.rand(4, generator=torch.Generator(x.device)),
    "integer product": lambda x: x.long()[None] @ x.long()[:, None],
    "another rank's device": lambda x: x.to("cuda:1"),
    "in the backward pass": lambda x: backward_with(lambda gradient: gradient * torch.ones(4), x),
}
WAITS = {
    "item": lambda x: x.sum().item(),
    "item in inference mode": torch.inference_mode()(lambda x: x.sum().item()),
    "if": lambda x: 1 if x.any() else 0,
    "tolist": lambda x: x.tolist(),
    "download": lambda x: x.cpu(),
    "upload": lambda x: torch.tensor([1.0], device=x.device),
    "upload from unpinned memory": lambda x: torch.ones(4).to(x.device, non_blocking=True),
    "mask": lambda x: x[x > 0],
    "list of indices": lambda x: x[[0, 2]],
    "number at indices": lambda x: x.__setitem__(x.long(), 1.0),
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "where with a host scalar": lambda x: torch.where(x > 0, x, torch.zeros(())),
    "moving a layer": lambda x: nn.Linear(4, 4, bias=False).to(x)(x),
    "synchronize": lambda x: torch.cuda.synchronize(),
    "in the backward pass": lambda x: backward_with(lambda gradient: gradient / gradient.sum().item(), x),
}
FINE = {
    "numbers": lambda x: torch.where(x > 0, x * 2, 0.0) + torch.tensor(1.0),
    "pinned upload": lambda x: torch.ones(4).pin_memory().to(x.device, non_blocking=True),
    "number under a mask": lambda x: x.__setitem__(x > 0, 1.0) or x,
    "one_hot": lambda x: F.one_hot(x.long(), 3),
    "deepcopy": lambda x: copy.deepcopy(x),
    "gradient": lambda x: backward_with(lambda gradient: gradient, x),
}


def backward_with(hook, x):
    x.requires_grad_().register_hook(hook)
    x[1:].square().sum().backward()
    return x.grad


@pytest.mark.parametrize("fault", FAULTS)
def test_a_tensor_on_the_wrong_side_is_refused(fault):
    with simulated_device(), pytest.raises((RuntimeError, TypeError), match="device"):
        FAULTS[fault](torch.ones(4, device="cuda"))


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_is_counted_and_its_line_named(wait):
    with simulated_device() as device:
        WAITS[wait](torch.ones(4, device="cuda"))
    [found] = device.waits
    assert found.startswith("test_simulated_device.py:")


@pytest.mark.parametrize("case", FINE)
def test_what_cuda_does_without_waiting_passes(case):
    with simulated_device() as device:
        assert FINE[case](torch.ones(4, device="cuda")).is_cuda
    assert device.waits == []


def test_operations_and_memory_are_counted_but_views_are_free():
    with simulated_device() as device:
        x = torch.ones(10, 100, device="cuda")
        for _ in range(3):
            x = x.T[None, 1:].squeeze(0).exp()
        torch.ones(5000).exp()
    assert device.operations == {"ones": 1, "exp": 3}
    assert device.peak_bytes == 4 * (1000 + 990)


def test_torch_is_left_as_it_was():
    before = torch.cuda.is_available(), torch.zeros, torch.Tensor.to, torch.Generator
    with simulated_device():
        x = torch.ones(4, device="cuda")
    assert (torch.cuda.is_available(), torch.zeros, torch.Tensor.to, torch.Generator) == before
    assert x.is_cpu


def test_each_backend_refuses_what_it_cannot_carry(ranks):
    def job():
        with simulated_device("nccl") as device:
            on_device = torch.ones(2, device="cuda")
            dist.all_reduce(on_device)
            assert (on_device.device.index, device.waits) == (dist.get_rank(), [])
            with pytest.raises(RuntimeError, match="NCCL cannot"):
                dist.all_reduce(torch.ones(2))
        with simulated_device("gloo"), pytest.raises(RuntimeError, match="gloo cannot"):
            dist.send(torch.ones(2, device="cuda"), 1 - dist.get_rank())
        return on_device.tolist()

    assert ranks(2).run(job) == [[2, 2]] * 2
