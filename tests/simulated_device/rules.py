"""CUDA's rules, applied to every operation that reaches torch's dispatcher: what may be mixed, and what waits."""

import math
from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_device.device import DEVICE, EITHER, HOST, PINNED, is_on_device, place_of
from simulated_device.operators import CUDA_ONLY

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_READS_A_STATUS = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_lstsq"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FREE = _ALLOCATIONS | {"_unsafe_view", "set_", "resize_", "is_set_to"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "mv", "addmv", "dot", "convolution"}
_POINT_TO_POINT = {"send", "recv_", "recv_any_source_"}


@dataclass(frozen=True)
class _Facts:
    name: str
    namespace: str
    is_composite: bool
    is_free: bool
    waits: bool
    writes_first: bool


@cache
def _facts(op):
    name = op.overloadpacket.__name__
    arguments = op._schema.arguments
    return _Facts(
        name=name,
        namespace=op.namespace,
        is_composite=op.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE),
        is_free=op.is_view or name in _FREE or torch.Tag.inplace_view in op.tags,
        waits=name in _READS_A_STATUS or (name not in _INDEXING and not _READS_VALUES.isdisjoint(op.tags)),
        writes_first=bool(arguments and arguments[0].alias_info and arguments[0].alias_info.is_write),
    )


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], int):
            found += _tensors(value)
    return found


def _launches(name, args):
    """CUDA takes a foreach operation's tensors together only if its lists match, item by item, in dense layouts."""
    if not name.startswith("_foreach_"):
        return 1
    lists = [values for values in args if isinstance(values, list | tuple) and isinstance(values[0], Tensor)]
    layouts = [[_layout(tensor) for tensor in tensors] for tensors in lists]
    is_dense = all(_is_dense(layout) for layout in layouts[0])
    return 1 if is_dense and all(others == layouts[0] for others in layouts) else len(lists[0])


def _layout(tensor):
    return [(stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size != 1]


def _is_dense(layout):
    return 1 + sum(stride * (size - 1) for stride, size in layout) == math.prod(size for _, size in layout)


class Rules(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled here, and the guard against it is slow.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        facts = _facts(op)
        if facts.is_composite:  # In inference mode these arrive whole.
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)

        inputs = _tensors((*args, *kwargs.values()))
        places = [place_of(tensor) for tensor in inputs]
        if facts.namespace == "c10d":
            self._check_collective(facts.name, args, places)
            return op(*args, **kwargs)
        if self.device.is_named(kwargs.get("device")):
            kwargs["device"] = torch.device("cpu")
        elif DEVICE not in places:
            return self._run_on_host(op, args, kwargs, inputs, places)

        on_host = [tensor for tensor, place in zip(inputs, places, strict=True) if place in (HOST, PINNED)]
        self._check(facts, args, kwargs, on_host, has_device_input=DEVICE in places)
        result = CUDA_ONLY.get(facts.name, op)(*args, **kwargs)
        for tensor in _tensors((result,)):
            if not any(tensor is other for other in on_host):
                self.device.put(tensor, DEVICE)
        if not facts.is_free:
            self.device.operations[facts.name] += _launches(facts.name, args)
        return result

    def _run_on_host(self, op, args, kwargs, inputs, places):
        generator = kwargs.get("generator")
        if generator is not None and generator._cdata in self.device.generators:
            raise RuntimeError(f"{op}: a generator of the device cannot fill a tensor on the host")
        result = op(*args, **kwargs)
        if HOST not in places and PINNED not in places:
            for tensor in _tensors((result,)):
                self.device.put(tensor, EITHER)
        return result

    def _check(self, facts, args, kwargs, on_host, has_device_input):
        name = facts.name
        generator = kwargs.get("generator")
        if generator is not None and generator._cdata not in self.device.generators:
            raise RuntimeError(f"{name}: a generator of the host cannot fill a tensor on the device")
        if facts.namespace == "mkldnn" or (name in _PRODUCTS and not args[0].is_floating_point()):
            raise RuntimeError(f"{name} is not implemented on the device for {args[0].dtype}")

        if name in _INDEXING:
            self._check_indexing(name, *args[:3])
        elif on_host and name in ("copy_", "_foreach_copy_"):
            is_non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
            if not is_non_blocking or any(place_of(tensor) is not PINNED for tensor in on_host):
                self.device.wait("a blocking copy")
        elif on_host and has_device_input:
            # A 0-d tensor on the host may stand for a number, but not for a result.
            written = _tensors([args[0] if facts.writes_first else None, kwargs.get("out")])
            if any(tensor.ndim or any(tensor is other for other in written) for tensor in on_host):
                shapes = [list(tensor.shape) for tensor in on_host]
                raise RuntimeError(f"{name}: expected all tensors on the device, but {shapes} are on the host")
            if name == "where":
                self.device.wait("where copies a 0-d tensor from the host")
        elif facts.waits and kwargs.get("output_size") is None:
            self.device.wait(name)

    def _check_indexing(self, name, target, indices, values=None):
        indices = _tensors(indices)
        if place_of(target) in (HOST, PINNED):
            raise RuntimeError(f"{name}: a tensor on the host cannot take indices or values from the device")
        has_host_values = values is not None and place_of(values) in (HOST, PINNED)
        if has_host_values and values.ndim:
            raise RuntimeError(f"{name}: expected all tensors on the device, but the values are on the host")

        has_mask = any(index.dtype == torch.bool for index in indices)
        if any(place_of(index) in (HOST, PINNED) for index in indices):
            self.device.wait(f"{name} copies its indices from the host")
        elif has_mask and has_host_values and len(indices) == 1:
            return  # This becomes masked_fill_.
        elif has_mask:
            self.device.wait(f"{name} counts its mask")
        elif values is not None and not is_on_device(values):
            self.device.wait(f"{name} copies its value from the host")

    def _check_collective(self, name, args, places):
        group = dist.ProcessGroup.unbox(next(value for value in args if isinstance(value, torch.ScriptObject)))
        if group.group_name in self.device.nccl_groups:
            if HOST in places or PINNED in places:
                raise RuntimeError(f"{name}: NCCL cannot take a tensor on the host")
            self.device.operations[name] += 1
        elif DEVICE in places:
            if name in _POINT_TO_POINT:
                raise RuntimeError(f"{name}: gloo cannot send or receive a tensor on the device")
            self.device.wait(f"gloo's {name} goes through the host")
