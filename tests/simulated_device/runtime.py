"""Stand-ins for `torch.cuda`, generators, autocast and NCCL."""

import time
from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist

_MEMORY_BYTES = 16 * 2**30


def cuda_patches(device):
    """(owner, replacements) pairs."""
    start_autocast = torch.autocast.__init__
    is_autocast_enabled = torch.is_autocast_enabled
    get_autocast_dtype = torch.get_autocast_dtype

    class Stream:
        """Operations run in the host's order, so there is nothing for one stream to wait for in another."""

        def __init__(self, *args, **kwargs):
            pass

        wait_stream = wait_event = _do_nothing

        def synchronize(self):
            device.wait("Stream.synchronize")

        def record_event(self):
            event = Event()
            event.record()
            return event

    class Event:
        """The device is as slow as it may be: it has passed an event only once the host has waited for it."""

        def __init__(self, enable_timing=False):
            self.times_drained = -1

        def record(self, stream=None):
            self.time = time.perf_counter()
            self.times_drained = device.times_drained

        def query(self):
            return device.times_drained > self.times_drained

        def synchronize(self):
            if not self.query():
                device.wait("Event.synchronize")

        def elapsed_time(self, end):
            if not end.query():
                raise RuntimeError("both events must be completed before calculating elapsed time")
            return 1000 * (end.time - self.time)

    class Generator(torch.Generator):
        def __new__(cls, name="cpu", **named):
            generator = super().__new__(cls)
            if device.is_named(named.get("device", name)):
                device.generators[generator._cdata] = generator
            return generator

        __init__ = _do_nothing

        def manual_seed(self, seed):
            # From one seed, a GPU draws other numbers than the CPU.
            return super().manual_seed(seed ^ 1 if self._cdata in device.generators else seed)

    def set_device(name):
        index = name if isinstance(name, int) else torch.device(name).index
        if not 0 <= index < device.count:
            raise RuntimeError(f"invalid device ordinal {index}")
        device.index = index

    def properties(name=None):
        return SimpleNamespace(name="simulated", uuid=device.index, total_memory=_MEMORY_BYTES, major=8, minor=0)

    def reset_peak_memory_stats(name=None):
        device.peak_bytes = device.allocated_bytes

    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: device.count,
        "current_device": lambda: device.index,
        "set_device": set_device,
        "get_arch_list": lambda: ["sm_80"],
        "get_device_properties": properties,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda name=None: device.wait("synchronize"),
        "mem_get_info": lambda name=None: (_MEMORY_BYTES - device.allocated_bytes, _MEMORY_BYTES),
        "reset_peak_memory_stats": reset_peak_memory_stats,
        "Event": Event,
        **dict.fromkeys(["Stream", "current_stream"], Stream),
        **dict.fromkeys(["device", "stream"], nullcontext),
        **dict.fromkeys(["memory_allocated", "memory_reserved"], lambda name=None: device.allocated_bytes),
        **dict.fromkeys(["max_memory_allocated", "max_memory_reserved"], lambda name=None: device.peak_bytes),
        **dict.fromkeys(["_lazy_init", "init", "empty_cache", "manual_seed", "manual_seed_all"], _do_nothing),
    }
    # The CPU's autocast stands in for CUDA's.
    autocast = {
        "is_autocast_enabled": lambda device_type="cuda": is_autocast_enabled("cpu"),
        "get_autocast_dtype": lambda device_type: get_autocast_dtype("cpu"),
    }
    return [
        (torch.cuda, cuda),
        (torch.cuda.nccl, {"version": lambda: (0, 0, 0)}),
        (torch, {"Generator": Generator, **autocast}),
        (torch.autocast, {"__init__": lambda self, device_type, *args, **kw: start_autocast(self, "cpu", *args, **kw)}),
        (torch.accelerator, {"current_accelerator": _do_nothing}),  # It would ask the driver.
    ]


def distributed_patches(device):
    """gloo carries the groups that are NCCL's in name, and `Rules` holds them to NCCL's rules."""
    start = dist.init_process_group
    make_group = dist.new_group

    def get_backend(group=None):
        return "nccl" if (group or dist.group.WORLD).group_name in device.nccl_groups else "gloo"

    def init_process_group(backend, **options):
        start("gloo", **options)
        if backend == "nccl":
            device.nccl_groups.add(dist.group.WORLD.group_name)

    def new_group(ranks=None, backend=None, **options):
        group = make_group(ranks, backend="gloo", **options)
        if (backend or get_backend()) == "nccl" and isinstance(group, dist.ProcessGroup):
            device.nccl_groups.add(group.group_name)
        return group

    def barrier(group=None, async_op=False, device_ids=None):
        if get_backend(group) == "nccl":
            device.wait("NCCL's barrier")
        token = torch.zeros(1, device="cuda" if get_backend(group) == "nccl" else "cpu")
        return dist.all_reduce(token, group=group, async_op=async_op)

    functions = [get_backend, init_process_group, new_group, barrier]
    return [(dist, {function.__name__: function for function in functions} | {"is_nccl_available": lambda: True})]


def _do_nothing(*args, **kwargs):
    pass
