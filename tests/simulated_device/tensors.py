"""What Python sees of a tensor's place: `.device`, `.to`, `.numpy`, and the functions that make tensors."""

import functools

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._python_dispatch import _disable_current_modes

from simulated_device.device import DEVICE, HOST, PINNED, is_on_device, place_of

_CPU = torch.device("cpu")
_REAL = torch._C.TensorBase
_REAL_PARSE_TO = torch._C._nn._parse_to
_FACTORIES = ["arange", "empty", "eye", "full", "linspace", "ones", "rand", "randint", "randn", "randperm", "zeros"]
_LIKE_FACTORIES = ["empty_like", "full_like", "ones_like", "rand_like", "randn_like", "zeros_like"]
_NEW_FACTORIES = ["new_empty", "new_full", "new_ones", "new_zeros"]


def tensor_patches(device):
    """(owner, replacements) pairs."""
    return [
        (Tensor, _place_attributes(device) | _transfers(device) | _host_reads(device)),
        (Tensor, {name: _factory(device, getattr(_REAL, name), inherits=True) for name in _NEW_FACTORIES}),
        (torch, {name: _factory(device, getattr(torch, name), inherits=True) for name in _LIKE_FACTORIES}),
        (torch, {name: _factory(device, getattr(torch, name), inherits=False) for name in _FACTORIES}),
        (torch, {"tensor": _from_data(torch.tensor), "as_tensor": _from_data(torch.as_tensor)}),
        (
            torch._C,
            {"_group_tensors_by_device_and_dtype": _group_by_device(torch._C._group_tensors_by_device_and_dtype)},
        ),
        (torch._C._nn, {"_parse_to": _parse_to}),
        (F, {"one_hot": _one_hot(device, F.one_hot)}),
    ]


def _place_attributes(device):
    deepcopy = Tensor.__deepcopy__

    def get_device(tensor):
        return torch.device("cuda", device.index) if is_on_device(tensor) else _REAL.device.__get__(tensor)

    def copy_in_place(tensor, memo):
        with _disable_current_modes():
            return device.put(deepcopy(tensor, memo), place_of(tensor))

    return {
        "device": property(get_device),
        "is_cuda": property(is_on_device),
        "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
        "is_pinned": lambda tensor: place_of(tensor) is PINNED,
        "record_stream": lambda tensor, stream: None,
        "__deepcopy__": copy_in_place,
    }


def _parse_to(*args, **kwargs):
    """The device, dtype, non_blocking and memory format that the arguments of a `.to` ask for."""
    name, *others = _REAL_PARSE_TO(*args, **kwargs)
    if args and isinstance(args[0], Tensor):
        name = args[0].device
    return name, *others


def _transfers(device):
    class Transfer(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor, place, dtype, non_blocking, memory_format):
            ctx.origin = tensor.device, tensor.dtype
            target = device.put(torch.empty_like(tensor, dtype=dtype, memory_format=memory_format, device=_CPU), place)
            return target.copy_(tensor, non_blocking)

        @staticmethod
        def backward(ctx, gradient):
            return gradient.to(*ctx.origin), None, None, None, None

    def to(tensor, *args, copy=False, **kwargs):
        name, dtype, non_blocking, memory_format = _parse_to(*args, **kwargs)
        dtype = dtype or tensor.dtype
        memory_format = memory_format or torch.preserve_format
        if name is not None and name.type == "meta":
            return _REAL.to(tensor, name, dtype)
        if name is None or device.is_named(name) == is_on_device(tensor):
            return _REAL.to(tensor, dtype, copy=copy, memory_format=memory_format)
        host = PINNED if non_blocking else HOST  # as torch allocates it
        return Transfer.apply(tensor, host if is_on_device(tensor) else DEVICE, dtype, non_blocking, memory_format)

    def pin_memory(tensor):
        if is_on_device(tensor):
            raise RuntimeError("cannot pin a tensor on the device")
        return tensor if place_of(tensor) is PINNED else device.put(tensor.clone(), PINNED)

    return {
        "to": to,
        "cpu": lambda tensor, **options: to(tensor, "cpu", **options),
        "cuda": lambda tensor, name="cuda", **options: to(tensor, name, **options),
        "new_tensor": lambda tensor, data, **options: torch.tensor(
            data, **({"dtype": tensor.dtype, "device": tensor.device} | options)
        ),
        "pin_memory": pin_memory,
    }


def _host_reads(device):
    def numpy(tensor, *, force=False):
        if is_on_device(tensor) and not force:
            raise TypeError("can't convert a tensor on the device to numpy; use Tensor.cpu() first")
        return _REAL.numpy(tensor.cpu(), force=force)

    def tolist(tensor):
        return _REAL.tolist(tensor.cpu())

    return {"numpy": numpy, "tolist": tolist}


def _factory(simulated, make, *, inherits):
    """Without `device`, a factory that `inherits` follows its argument, and any other means the host."""

    @functools.wraps(make)
    def placed(*args, device=None, pin_memory=False, **kwargs):
        if simulated.is_named(device):
            return simulated.put(make(*args, device="cuda", **kwargs), DEVICE)
        if inherits and device is None and not pin_memory:
            return make(*args, **kwargs)
        if device is not None:
            kwargs["device"] = device
        return simulated.put(make(*args, **kwargs), PINNED if pin_memory else HOST)

    return placed


def _from_data(make):
    @functools.wraps(make)
    def placed(data, *args, device=None, **kwargs):
        if isinstance(data, list | tuple):  # torch reads tensors in a list one at a time.
            data = [value.cpu() if isinstance(value, Tensor) else value for value in data]
        tensor = make(data, *args, **kwargs)
        return tensor if device is None else tensor.to(device)

    return placed


def _group_by_device(group):
    """torch's optimisers and gradient clipping move their scalars to the devices that this reports."""

    def grouped(lists, with_indices=False):
        groups = group(lists, with_indices).items()
        return {(members[0][0].device, dtype): (members, indices) for (_, dtype), (members, indices) in groups}

    return grouped


def _one_hot(device, one_hot):
    def unchecked(labels, num_classes=-1):
        if num_classes == -1:
            return one_hot(labels)
        with device.ignoring_waits():
            return one_hot(labels, num_classes)

    return unchecked
