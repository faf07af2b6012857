"""A second device for machines that have none. Its tensors hold real values, and refuse to meet the CPU's."""

import torch
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
DEVICE = torch.device("meta")


class Remote(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=DEVICE, **layout)
        tensor.values_ = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return run(op, args, kwargs or {})

    def tolist(self):
        return self.values_.tolist()


def run(op, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    is_remote = any(isinstance(each, Remote) for each in tensors)
    if not is_remote and (kwargs.get("device") != DEVICE or any(isinstance(each, FakeTensor) for each in tensors)):
        return op(*args, **kwargs)
    takes_local = op is aten.copy_.default or (op is aten.index.Tensor and isinstance(args[0], Remote))
    if is_remote and not takes_local and any(each.dim() and not isinstance(each, Remote) for each in tensors):
        raise RuntimeError(f"{op} got tensors from two devices")
    local, named = tree_map_only(Remote, lambda each: each.values_, (args, kwargs))
    result = op(*local, **named | ({"device": torch.device("cpu")} if "device" in named else {}))
    if kwargs.get("device") == torch.device("cpu") or (op is aten.copy_.default and not isinstance(args[0], Remote)):
        return result
    return return_and_correct_aliasing(op, args, kwargs, tree_map_only(torch.Tensor, Remote, result))


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return run(op, args, kwargs or {})


class Literals(TorchFunctionMode):
    """These fill their result without an operator."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor and isinstance(args[0], Remote):
            return Remote(args[0].values_.new_tensor(*args[1:], **kwargs))
        if function is torch.unravel_index and isinstance(args[0], Remote):
            return tuple(map(Remote, function(args[0].values_, *args[1:], **kwargs)))
        if function is torch.tensor and kwargs.get("device") == DEVICE:
            return Remote(function(*args, **kwargs | {"device": "cpu"}))
        return function(*args, **kwargs)
