"""Compiled networks on several ranks: how many graphs they make, and when CUDA graphs are freed."""

import sys
from contextlib import suppress
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import equipart
from equipart import cli, distributed
from fresh_ranks import results, run_fresh
from scripted import cue, scripted
from small_runs import assert_same_steps, small_overrides, small_run, write_patterns

pytestmark = pytest.mark.slow

EXACT = (
    "train.precision=fp64",
    "train.max_steps=2",
    "optim.name=sgd",
    "optim.lr=1",
    "method.hidden_dim=5000",
)  # 2 buckets
GRAPHS = "train.compile=true", "train.cuda_graphs=true"


def without_inductor():
    """It takes a minute. The mock counts the graphs that it would have got."""
    from torch._inductor import compile_fx

    return mock.patch.object(compile_fx, "compile_fx", side_effect=lambda graph, *_, **__: graph.forward)


def test_a_network_is_cut_at_the_buckets_of_gradients_unless_it_is_to_be_a_cuda_graph(ranks, tmp_path):
    def count_graphs(name, *options):
        torch.compiler.reset()
        with without_inductor() as inductor:
            small_run(tmp_path, tmp_path / name, *EXACT, *options)
        return inductor.call_count

    small_run(write_patterns(tmp_path, 26), tmp_path / "eager", *EXACT)
    assert min(ranks(2).run(count_graphs, "cut", "train.compile=true")) > 1
    assert ranks(2).run(count_graphs, "whole", *GRAPHS) == [1, 1]
    assert_same_steps(tmp_path / "cut", tmp_path / "eager")
    assert_same_steps(tmp_path / "whole", tmp_path / "eager")


@pytest.mark.parametrize(("interface", "mishap"), [("command", None), ("command", "SIGTERM"), ("python", "raise")])
def test_cuda_graphs_are_freed_before_the_process_group_ends(tmp_path, interface, mishap):
    overrides = small_overrides(write_patterns(tmp_path, 26), tmp_path / "run", *scripted(tmp_path / "cues"), *GRAPHS)
    for rank in (0, 1) if mishap else ():
        cue(tmp_path / "cues", mishap, step=1, rank=rank)

    def run():
        from torch._inductor import cudagraph_trees

        events = mock.Mock()
        events.destroy.side_effect = dist.destroy_process_group
        with (
            mock.patch.object(cudagraph_trees, "reset_cudagraph_trees", events.free),
            mock.patch.object(dist, "destroy_process_group", events.destroy),
            mock.patch.object(
                torch.compiler, "set_stance", lambda _, own=torch.compiler.set_stance: own("force_eager")
            ),
        ):
            if interface == "python":
                with pytest.raises(LookupError):
                    equipart.train(overrides)
                distributed.destroy_process_group()
            else:
                sys.argv = ["equipart", "train", *overrides, "train.epochs=2"]
                with suppress(SystemExit):
                    cli.main()
        return [name for name, *_ in events.mock_calls]

    for *earlier, last in results(run_fresh(run, 2)):
        assert (set(earlier), last) == ({"free"}, "destroy")
