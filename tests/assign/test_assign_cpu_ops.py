import os
import subprocess
import sys
import threading
import time

import pytest
import torch
from threadpoolctl import threadpool_info
from torch.testing import assert_close

from equipart.assign import cpu_ops

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_each_thread_has_the_callers_inference_mode_and_starts_no_more_threads():
    before, barrier = torch.get_num_threads(), threading.Barrier(2, timeout=30)

    def work(item):
        barrier.wait()
        pools = [pool for pool in threadpool_info() if pool["user_api"] == "openmp"]  # Asking torch would set it.
        counts[item] = min(pool["num_threads"] for pool in pools)

    torch.set_num_threads(2)
    try:
        with torch.inference_mode(), cpu_ops.Threads() as threads:
            counts = torch.zeros(2)
            threads.map(work, range(2))
    finally:
        torch.set_num_threads(before)
    assert counts.tolist() == [1, 1]


def test_an_error_in_one_thread_stops_the_others():
    before, failed, done = torch.get_num_threads(), threading.Event(), []

    def work(item):
        if item == 1:
            failed.set()
            raise KeyError(item)
        assert failed.wait(30)
        time.sleep(0.001)
        done.append(item)

    torch.set_num_threads(2)
    try:
        with pytest.raises(KeyError), cpu_ops.Threads() as threads:
            threads.map(work, range(10_000))
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    assert len(done) < 9_000


def test_the_product_for_amd_processors_equals_the_plain_one(monkeypatch):
    monkeypatch.setattr(cpu_ops, "_IS_AMD", True)
    rows, others = torch.randn(1001, 67), torch.randn(301, 67)
    assert_close(cpu_ops.linear(rows, others.T.contiguous().T), rows @ others.T, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_int8_is_not_used_where_onednn_would_overflow():
    code = "from equipart.assign import cpu_ops; print(cpu_ops.has_fast_int8())"
    found = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"})
    assert found.strip() == b"False"
