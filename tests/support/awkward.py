"""Values and targets that writers and readers have got wrong, and what it means for one to come back whole."""

import argparse
import collections
import contextlib
import importlib
import itertools
import sys
import warnings
from dataclasses import dataclass

import torch
from torch import nn

from . import bits, quietly, tree


@dataclass
class Case:
    """One row. Each field but `make` says which writers may fall short of the original, and how."""

    make: object
    flat: bool = True  # safetensors can hold it. If not, it refuses, or `convert` says what it left out.
    split: bool = False  # safetensors stores apart what shares a part of its memory, and warns
    warns: bool = False  # every writer warns that the sharing is lost
    refused: bool = False  # every writer refuses it
    converts: bool = True  # `convert` keeps all of it. If not, it says so.
    folder: bool = True  # a sharded folder can hold it
    device: object = None  # where it is made, if not on the CPU


def z():
    return torch.randn(2, 3, dtype=torch.cfloat)


def both(base, second):
    return {"a": base, "b": second(base)}


def with_attribute():
    parameter = nn.Parameter(torch.randn(2))
    parameter.no_decay = True
    return {"p": parameter}


def cyclic():
    state = {"w": torch.randn(2), "inner": {}}
    state["inner"]["outer"] = state
    return state


def freed(keep):
    tensor = torch.randn(8)[2:]
    tensor.untyped_storage().resize_(keep)
    return {"x": tensor}


def small_arrays():
    np = importlib.import_module("numpy")  # the tests of devices do without it
    return {
        "w": torch.ones(1),
        "x": [np.zeros(0), np.zeros(0), b"", np.ones(1, "u1"), np.ones(1, "u1"), b"\1"],
    }


def per_channel():
    return torch.quantize_per_channel(
        torch.randn(3, 4), torch.rand(3).double() + 0.1, torch.arange(3), 0, torch.qint8
    )


class Wrapper(torch.Tensor):
    """A subclass that keeps its values in another tensor, as quantized weights do."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*(arg.inner if isinstance(arg, cls) else arg for arg in args), **(kwargs or {}))
        return cls(result) if isinstance(result, torch.Tensor) else result


VALUES = {
    "scalar": Case(lambda: {"x": torch.tensor(1.5)}),
    "empty": Case(lambda: {"x": torch.empty(0, 3), "y": torch.empty(0, 3), "w": torch.ones(1)}),
    "dtypes": Case(
        lambda: {
            str(d)[6:]: torch.randn(3).to(d)
            for d in (torch.bool, torch.int8, torch.bfloat16, torch.double, torch.float8_e4m3fn)
        }
    ),
    "not finite": Case(lambda: {"x": torch.tensor([float("nan"), float("inf"), -0.0])}),
    "transposed": Case(lambda: {"x": torch.randn(3, 4).t()}),
    "strided": Case(lambda: {"x": torch.randn(5, 8)[1:, ::3]}),
    "expanded": Case(lambda: {"x": torch.randn(1, 3).expand(4, 3)}),
    "unfolded": Case(lambda: {"x": torch.randn(8).unfold(0, 3, 1)}),
    "channels last": Case(lambda: {"x": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)}),
    "large with gaps": Case(lambda: {"x": torch.randn(700, 2, 400)[:, 0]}),
    "conjugate": Case(lambda: {"x": z().conj()}),
    "negative": Case(lambda: {"x": z().conj().imag}),
    "one object twice": Case(lambda: both(torch.randn(3), lambda x: x)),
    "tied": Case(lambda: both(torch.randn(3), torch.detach)),
    "tied to its transpose": Case(lambda: both(torch.randn(3, 3), torch.t), split=True),
    "tied to its conjugate": Case(lambda: both(z(), torch.conj), split=True),
    "tied to its negative": Case(lambda: {"a": (x := z()).imag, "b": x.conj().imag}, split=True),
    "overlapping": Case(lambda: {"a": (x := torch.randn(30))[10:20], "b": x[15:30]}, split=True),
    "one storage as two dtypes": Case(lambda: both(z(), torch.real), warns=True),
    "parameters": Case(lambda: dict(nn.Linear(2, 3).named_parameters())),
    "a frozen parameter": Case(lambda: {"p": nn.Parameter(torch.randn(2), False)}),
    "a leaf with a gradient": Case(lambda: {"x": torch.randn(2, requires_grad=True)}),
    "a parameter and its data": Case(lambda: both(nn.Parameter(torch.randn(3)), torch.detach)),
    "data and its parameter": Case(lambda: both(torch.randn(3), nn.Parameter)),
    "an attribute": Case(with_attribute, converts=False),
    "coo": Case(lambda: {"x": torch.eye(3).to_sparse(), "w": torch.ones(1)}, flat=False),
    "csr": Case(lambda: {"x": torch.eye(3).to_sparse_csr(), "w": torch.ones(1)}, flat=False),
    "quantized": Case(
        lambda: {"x": torch.quantize_per_tensor(torch.randn(3, 4), 0.1, 3, torch.quint8), "w": torch.ones(1)},
        flat=False,
    ),
    "per channel": Case(lambda: {"x": per_channel(), "w": torch.ones(1)}, flat=False),
    "1 and its text": Case(lambda: {1: torch.zeros(2), "1": torch.ones(2)}, flat=False),
    "a dotted key and a path": Case(lambda: {"a.b": torch.zeros(2), "a": {"b": torch.ones(3)}}, flat=False),
    "odd keys": Case(
        lambda: {"w": torch.ones(1), "x": {(1, 2): torch.randn(1), None: torch.randn(1), 0.5: 1}}, flat=False
    ),
    "empty containers": Case(lambda: {"w": torch.ones(1), "d": {}, "l": [], "t": (), "n": None}, flat=False),
    "lists": Case(
        lambda: {"w": torch.ones(1), "x": [1, [torch.randn(2), {"y": torch.randn(1)}], [2, 3]]}, flat=False
    ),
    "tied into a tuple": Case(lambda: both(torch.randn(3), lambda x: (1, x)), flat=False),
    "tied into a deque": Case(lambda: both(torch.randn(3), lambda x: collections.deque([x])), flat=False),
    "tied into a Namespace": Case(
        lambda: both(torch.randn(3), lambda x: argparse.Namespace(x=x)), flat=False
    ),
    "a shared dict": Case(
        lambda: {"w": torch.ones(9), "a": (d := {"x": torch.randn(2)}), "b": d}, flat=False
    ),
    "a cycle": Case(cyclic, flat=False, converts=False),
    "small arrays": Case(small_arrays, flat=False),
    "a list at the top": Case(lambda: [torch.randn(2)], flat=False, folder=False),
    "on meta": Case(lambda: {"x": torch.empty(2, device="meta")}, refused=True),
    "a storage on meta": Case(lambda: {"x": torch.UntypedStorage(8, device="meta")}, refused=True),
    "efficient zeros": Case(lambda: {"x": torch._efficientzerotensor((4, 5))}, refused=True),
    "freed": Case(lambda: freed(0), refused=True),
    "shrunk": Case(lambda: freed(12), refused=True),
    "not initialised": Case(lambda: {"x": nn.UninitializedParameter()}, refused=True),
}


def leaves(value, path=(), above=()):
    """Yield (path, value) through any container, with a container's length and a cycle's depth as values too."""
    value = vars(value) if isinstance(value, argparse.Namespace) else value
    if any(value is outer for outer in above):
        yield path, ("cycle", [value is outer for outer in above].index(True))
    elif isinstance(value, (dict, list, tuple, collections.deque)):
        yield path, ("length", len(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*path, key), (*above, value))
    else:
        yield path, value


def _bytes_of(tensor):
    """The address of each of a tensor's elements."""
    if tensor.layout is not torch.strided or tensor.numel() > 1000 or tensor.is_quantized:
        return set()
    steps = ([n * stride for n in range(size)] for size, stride in zip(tensor.shape, tensor.stride()))
    return {tensor.data_ptr() + sum(each) * tensor.itemsize for each in itertools.product(*steps)}


def describe(state, *, ties=True, flags=True):
    """All that must survive: values, dtypes, shapes, which tensors share memory, and `requires_grad`."""
    facts, memory = {}, {}
    for path, value in leaves(state):
        if isinstance(value, torch.Tensor):
            facts[path] = [value.dtype, value.layout, value.shape, bits(value)]
            facts[path] += (
                [isinstance(value, nn.Parameter), value.requires_grad, vars(value)] if flags else []
            )
            memory[path] = _bytes_of(value)
        else:
            is_array = isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))
            facts[path] = (value.dtype, value.tolist()) if is_array else (type(value), value)
    for a, b in itertools.permutations(memory, 2) if ties else ():
        facts[a, b] = bool(memory[a] & memory[b])
    return facts


def tied_layers():
    model = tree(a=nn.Linear(3, 3), b=nn.Linear(3, 3))
    model.b.weight = model.a.weight
    return model


def shared_child():
    return tree(a=(layer := nn.Linear(2, 2)), b=layer)


def flat_parameters():
    flat = torch.randn(10)
    return tree(a=nn.Parameter(flat[:4]), b=nn.Parameter(flat[4:].view(2, 3)))


def through_numpy():
    array = torch.randn(4).numpy()
    return tree(a=torch.from_numpy(array), b=torch.from_numpy(array))


def in_inference_mode():
    with torch.inference_mode():
        return nn.Linear(2, 2)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.count = torch.randn(2)

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


def hooked():
    model = tree(
        a=nn.Linear(2, 2), b=nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), c=nn.Linear(2, 2)
    )
    model.b.register_load_state_dict_post_hook(lambda module, keys: model.a.weight.sum().item() and None)
    return model


# Each makes a module with new random values.
TARGETS = {
    "plain": Case(lambda: nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))),
    "wrapped": Case(lambda: nn.DataParallel(tree(inner=nn.DataParallel(nn.Linear(2, 2))))),
    "a child called module": Case(lambda: tree(module=nn.Linear(2, 2), weight=torch.randn(2, 2))),
    "frozen": Case(lambda: nn.Linear(2, 2).requires_grad_(False)),
    "tied": Case(tied_layers),
    "a shared child": Case(shared_child),
    "one flat buffer": Case(flat_parameters, split=True),
    "tied through numpy": Case(through_numpy),
    "tied to its transpose": Case(lambda: tree(**both(torch.randn(3, 3), torch.t)), split=True),
    "tied to its conjugate": Case(lambda: tree(**both(z(), torch.conj)), split=True),
    "tied to its negative": Case(lambda: tree(a=(x := z()).imag, b=x.conj().imag), split=True),
    "one storage as two dtypes": Case(lambda: tree(**both(z(), torch.real)), warns=True),
    "strided": Case(lambda: tree(x=torch.randn(5, 8)[1:, ::3])),
    "expanded": Case(lambda: tree(x=torch.randn(1, 3).expand(4, 3))),
    "channels last": Case(lambda: nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)),
    "scalar and empty": Case(lambda: tree(x=torch.randn(()), y=torch.empty(0, 2), w=torch.randn(2))),
    "half": Case(lambda: nn.Linear(2, 2).half()),
    "recurrent": Case(lambda: nn.LSTM(2, 3)),
    "inference tensors": Case(in_inference_mode),
    "extra state": Case(Counting),
    "a hook that reads its sibling": Case(hooked),
    "sparse": Case(lambda: tree(x=torch.randn(3, 3).to_sparse(), w=torch.randn(2)), flat=False),
}


def outcome(function, *args):
    """Call a function. Returns its refusal or None, and our warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            function(*args)
            refusal = None
        except RuntimeError as error:
            refusal = error
    return refusal, " ".join(
        str(each.message) for each in caught if each.category.__name__ == "CheckpointWarning"
    )


def made(case, seed=0):
    torch.manual_seed(seed)
    with case.device or contextlib.nullcontext():
        return quietly(case.make)
