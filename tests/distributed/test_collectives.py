"""Each case runs without a process group, on 1, 2 and 3 ranks, in a subgroup without rank 0, and on a GPU."""

import io
import threading
import time
from collections import OrderedDict, defaultdict
from types import MappingProxyType

import pytest
import torch
from torch import nn
from torch.distributed import ReduceOp

from equipart import distributed as d
from equipart.distributed.groups import global_ranks
from fresh_ranks import as_separate_hosts, results, run_fresh

CASES = []


def case(function):
    CASES.append(function)
    return function


class Ranks:
    def __init__(self, group=None, device="cpu"):
        self.group = group
        self.device = device
        self.members = global_ranks(group)
        self.rank = d.get_rank(group)
        self.size = d.get_world_size(group)
        self.root = self.members[-1]
        self.is_root = d.get_rank() == self.root

    def value(self, rank=None, shape=(2, 3)):
        generator = torch.Generator().manual_seed(self.rank if rank is None else rank)
        return torch.randn(shape, generator=generator, dtype=torch.float64).to(self.device)

    def values(self, first=0):
        return [self.value(first + rank) for rank in range(self.size)]

    def uneven(self):
        return [self.value(rank, (rows, 3)) for rank, rows in enumerate([3, 0, 1][: self.size])]


def same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-12, rtol=1e-12)


def finish(work, async_op):
    assert (work is not None) == async_op
    assert not async_op or (work.wait() and work.is_completed())


@case
def broadcast_and_reductions(on):
    for async_op in (False, True):
        tensor = on.value()
        finish(d.broadcast(tensor, on.root, on.group, async_op), async_op)
        same(tensor, on.value(on.size - 1))
        for op, reduce in [(ReduceOp.SUM, torch.sum), (ReduceOp.MAX, torch.amax), (ReduceOp.AVG, torch.mean)]:
            everywhere = on.value()
            at_root = on.value()
            expected = reduce(torch.stack(on.values()), 0)
            finish(d.all_reduce(everywhere, op, on.group, async_op), async_op)
            finish(d.reduce(at_root, on.root, op, on.group, async_op), async_op)
            same(everywhere, expected)
            same(at_root, expected if on.is_root else on.value())
        finish(d.barrier(on.group, async_op), async_op)


@case
def strided_views_leave_their_neighbours_alone(on):
    tensor = on.value()
    expected = on.value()
    d.all_reduce(tensor[:, 0], group=on.group)
    d.broadcast(tensor[:, 2], on.root, on.group)
    expected[:, 0] = sum(on.values())[:, 0]
    expected[:, 2] = on.value(on.size - 1)[:, 2]
    same(tensor, expected)
    same(d.all_gather(on.value().T, group=on.group), [value.T for value in on.values()])


@case
def gathers(on):
    tensor = on.value().requires_grad_()
    same(d.gather(tensor, on.root, on.group), on.values() if on.is_root else None)
    parts, work = d.gather(tensor, on.root, on.group, async_op=True)
    work.wait()
    same(parts, on.values() if on.is_root else None)
    parts, work = d.all_gather(tensor, group=on.group, async_op=True)
    work.wait()
    same(parts, on.values())
    parts[on.rank].zero_()
    same(tensor, on.value())
    flags = d.all_gather(torch.tensor(on.rank == 1, device=on.device), group=on.group)
    assert [flag.item() for flag in flags] == [rank == 1 for rank in range(on.size)]


@case
def gathers_of_different_shapes(on):
    for shapes in ([(2, 5), (3, 1), (0, 4)], [(), (2, 1, 2), (3,)], [(0,), (0, 2), (0,)]):
        parts = [on.value(rank, shapes[rank]) for rank in range(on.size)]
        same(d.all_gather(parts[on.rank], False, on.group), parts)
    joined = d.all_gather_cat(on.uneven()[on.rank].requires_grad_(), on.group)
    same(joined, torch.cat(on.uneven()))
    assert not joined.requires_grad


@case
def scatters(on):
    for async_op in (False, True):
        output = on.value(99)
        parts = on.values(10)
        finish(d.scatter(output, parts if on.is_root else None, on.root, on.group, async_op), async_op)
        same(output, parts[on.rank])
        for op, reduce in [(ReduceOp.SUM, torch.sum), (ReduceOp.MIN, torch.amin)]:
            parts = on.values(10 * on.rank)
            finish(d.reduce_scatter(output, parts, op, on.group, async_op), async_op)
            same(output, reduce(torch.stack([on.value(10 * rank + on.rank) for rank in range(on.size)]), 0))
            same(parts, on.values(10 * on.rank))


@case
def messages(on):
    first = on.members[0]
    inbox = on.value(99, (3, 2)).T
    if on.size == 1:
        with pytest.raises(ValueError, match="no peer"):
            d.send(inbox, first, on.group)
    elif on.is_root:
        d.send(on.value(7), first, on.group)
        finish(d.irecv(inbox, first, on.group), True)
        same(inbox, on.value(8))
    elif on.rank == 0:
        assert d.recv(inbox, on.root, on.group) == on.root
        same(inbox, on.value(7))
        finish(d.isend(on.value(8), on.root, on.group), True)


@case
def objects(on):
    everyone = [{"rank": rank, "text": "é" * 1000 * rank} for rank in range(on.size)]
    assert d.generalized_all_gather(everyone[on.rank], on.group) == everyone
    assert d.generalized_gather(everyone[on.rank], on.root, on.group) == (everyone if on.is_root else [])
    assert d.broadcast_object(everyone[on.rank], on.root, on.group) == everyone[-1]
    seeds = [d.shared_random_seed(on.group) for _ in range(3)]
    assert len(set(seeds)) > 1 and d.generalized_all_gather(seeds, on.group) == [seeds] * on.size


@case
def dictionaries(on):
    items = [("tensor", on.value()), ("number", 2.0 * on.rank), (3, on.rank + 1)]
    local = OrderedDict(items[on.rank :] + items[: on.rank])
    mean = d.reduce_dict(local, on.group)
    total = d.reduce_dict(local, on.group, "sum")
    assert type(mean) is OrderedDict and list(mean) == list(local)
    same(mean["tensor"], sum(on.values()) / on.size)
    same(local["tensor"], on.value())
    assert mean["number"] == on.size - 1 and total[3] == sum(range(on.size + 1)) and type(total[3]) is int
    for mapping in (defaultdict(float, a=1.0), MappingProxyType({"a": 1.0}), {}):
        reduced = d.reduce_dict(mapping, on.group)
        assert type(reduced) is type(mapping) and reduced == mapping


@case
def weighted_means(on):
    value, weight = [(1.0, 5), (10.0, 4), (float("nan"), 0)][on.rank]
    given = {"number": value, "tensor": torch.tensor(value, dtype=torch.float16, device=on.device)}
    for form in (weight, torch.tensor(weight, device=on.device)):
        reduced = d.reduce_dict(given, on.group, weight=form)
        assert reduced["number"] == reduced["tensor"].item() == (1.0 if on.size == 1 else 5.0)
        assert reduced["tensor"].dtype == torch.float16


@case
def gradient_of_a_loss_that_differs_by_rank(on):
    def loss(rows, rank):
        return (rows @ rows.T * (rank + 1)).sin().sum()

    parts = [part.requires_grad_() for part in on.uneven()]
    sum(loss(torch.cat(parts), rank) for rank in range(on.size)).backward()
    for sizes in (None, [len(part) for part in parts]):
        local = parts[on.rank].detach().requires_grad_()
        loss(d.all_gather_with_grad(local, on.group, sizes), on.rank).backward()
        same(local.grad, parts[on.rank].grad)
    local = parts[on.rank].detach().requires_grad_(len(parts[on.rank]) > 0)
    loss(d.all_gather_with_grad(local, on.group), on.rank).backward()
    same(local.grad, parts[on.rank].grad if len(local) else None)


@case
def gradient_of_a_loss_that_all_compute_alike(on):
    for rows in (4, 1):
        whole, split = (on.value(0, (rows, 3)).requires_grad_() for _ in range(2))
        rejoined = d.diff_all_gather(d.diff_scatter(split, on.group).tanh(), on.group)
        same(rejoined, whole.tanh())
        for input, output in ((whole, whole.tanh()), (split, rejoined)):
            (gradient,) = torch.autograd.grad((output @ output.T).sin().sum(), input, create_graph=True)
            (gradient.square().sum() + output.sum()).backward()
        same(split.grad, whole.grad)


@case
def gradient_of_a_perceptron_whose_hidden_units_are_split(on):
    whole, split = (on.value(9).requires_grad_() for _ in range(2))
    weights = [value.requires_grad_() for value in on.values()]
    local = on.value().requires_grad_()
    sum((whole @ weight.T).tanh() @ weight for weight in weights).sin().sum().backward()
    d.diff_all_reduce((d.diff_copy(split, on.group) @ local.T).tanh() @ local, on.group).sin().sum().backward()
    same(split.grad, whole.grad)
    same(local.grad, weights[on.rank].grad)


@case
def mistakes_are_named(on):
    with pytest.raises(ValueError, match="rank 7 is not in the group"):
        d.broadcast(on.value(), 7, on.group)
    with pytest.raises(ValueError, match="must list the rows"):
        d.all_gather_with_grad(on.value(), on.group, [5] * on.size)
    with pytest.raises(ValueError, match="expected a list"):
        d.reduce_scatter(on.value(), [], group=on.group)
    with pytest.raises(ValueError, match="'mean' or 'sum'"):
        d.reduce_dict({}, on.group, "max")
    if on.size > 1:
        with pytest.raises(ValueError, match="their shapes are"):
            d.all_gather_cat(on.value(shape=(2, 1 + on.rank)), on.group)
        with pytest.raises(ValueError, match="another type"):
            d.all_gather_cat(on.value().float() if on.is_root else on.value(), on.group)
        with pytest.raises(ValueError, match="'extra' differ"):
            d.reduce_dict({"loss": 1.0} | ({"extra": 2.0} if on.is_root else {}), on.group)


every_case = pytest.mark.parametrize("check", CASES)


@every_case
def test_without_a_process_group(check):
    assert not d.is_dist_initialized()
    check(Ranks())


@pytest.mark.slow
@every_case
@pytest.mark.parametrize("size", [1, 2, 3])
def test_on_the_world(ranks, check, size):
    ranks(size).run(lambda: check(Ranks()))


@every_case
def test_in_a_subgroup_without_rank_0(ranks, check):
    def run():
        group = d.new_group([1, 2])
        if d.get_rank() == 0:
            with pytest.raises(ValueError, match="not a member"):
                d.all_gather(torch.zeros(1), group=group)
        else:
            check(Ranks(group))
            d.destroy_process_group(group)

    ranks(3).run(run)


@pytest.mark.gpu
@every_case
def test_cuda_tensors_over_gloo(ranks, check):
    ranks(2).run(lambda: check(Ranks(device="cuda")))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 2])
def test_over_nccl(size):
    def run():
        torch.distributed.init_process_group("nccl")
        for check in CASES:
            check(Ranks(device="cuda"))
        assert d.on_rank0(d.get_rank) == 0
        d.destroy_process_group()

    results(run_fresh(run, size, variables=as_separate_hosts(size)))


def test_ddp_with_3_1_and_0_rows_gives_the_gradient_of_one_process(ranks):
    def loss(rows, rank):
        return (rows @ rows.T + rank).sin().sum()

    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).double(), torch.randn(4, 3, dtype=torch.float64)

    def run():
        model, rows = make()
        parallel = nn.parallel.DistributedDataParallel(d.convert_batch_norm(model))
        loss(d.all_gather_with_grad(parallel(rows.split([3, 1, 0])[d.get_rank()])), d.get_rank()).backward()
        return [parameter.grad for parameter in model.parameters()]

    model, rows = make()
    (sum(loss(model(rows), rank) for rank in range(3)) / 3).backward()
    for gradients in ranks(3).run(run):
        same(gradients, [parameter.grad for parameter in model.parameters()])


def test_a_barrier_holds_everyone_until_the_last_arrives(ranks, tmp_path):
    def run():
        time.sleep(0.1 * d.get_rank())
        (tmp_path / str(d.get_rank())).touch()
        d.barrier()
        return len(list(tmp_path.iterdir()))

    assert ranks(3).run(run) == [3, 3, 3]


def test_on_rank0_shares_its_result_or_its_exception(ranks):
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def fail(error):
        raise error

    def run():
        assert d.on_rank0(lambda: f"from {d.get_rank()}") == "from 0"
        with pytest.raises(OSError, match="No space") as caught:
            d.on_rank0(lambda: fail(OSError(28, "No space left")))
        assert caught.value.errno == 28
        with pytest.raises(Exception, match="this and that"):
            d.on_rank0(lambda: fail(Awkward("this", "that")))
        with pytest.raises(TypeError, match="cannot pickle"):
            d.on_rank0(threading.Lock)

    ranks(3).run(run)


@pytest.mark.parametrize("rows", [0, 1, 5, 6, 7])
def test_shards_are_contiguous_and_as_even_as_can_be(rows):
    parts = [list(range(rows))[d.share(rows, rank, 3)] for rank in range(3)]
    assert parts == [part.tolist() for part in torch.arange(rows).tensor_split(3)]
    with pytest.raises(ValueError, match="rank 3 of 3"):
        d.share(rows, 3, 3)


def test_only_rank_0_prints(ranks):
    def run():
        file = io.StringIO()
        d.print_if_rank0("a", 1, sep="-", file=file)
        return file.getvalue()

    assert ranks(2).run(run) == ["a-1\n", ""]
