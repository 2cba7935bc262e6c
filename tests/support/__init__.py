"""Models and assertions that many tests use."""

import copy
import ctypes
import json
import os
import re
import subprocess
import sys
import textwrap
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import portable_ckpt as pc

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
SAMPLES = DATA / "checkpoints"
OTHER_TRAINERS = Path(os.environ.get("OTHER_TRAINERS", DATA))  # `nox -s other_trainers` writes them anew
TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
needs_fsdp2 = pytest.mark.skipif(TORCH < (2, 6), reason="fully_shard and DTensor are public from 2.6")


class Net(nn.Module):
    """The model of the sample checkpoints."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.bn = nn.BatchNorm2d(4)
        self.attn_module = nn.Linear(4, 4)
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        x = torch.relu(self.bn(self.conv(x))).mean(3).mean(2)
        return self.head(torch.tanh(self.attn_module(x)))


class Holder(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.model = net

    def forward(self, x):
        return self.model(x)


def tree(**members):
    """A module with these children, parameters and buffers."""
    module = nn.Module()
    for name, member in members.items():
        if type(member) is torch.Tensor:
            module.register_buffer(name, member)
        else:
            setattr(module, name, member)
    return module


def resnet(depths=(2, 2, 2, 2), classes=1000, head="fc"):
    """The keys of a ResNet, with narrow layers."""

    def block(inputs, width):
        shortcut = nn.Sequential(nn.Conv2d(inputs, width, 1, bias=False), nn.BatchNorm2d(width))
        return tree(
            conv1=nn.Conv2d(inputs, width, 3, bias=False),
            bn1=nn.BatchNorm2d(width),
            conv2=nn.Conv2d(width, width, 3, bias=False),
            bn2=nn.BatchNorm2d(width),
            **({"downsample": shortcut} if inputs != width else {}),
        )

    model, inputs = tree(conv1=nn.Conv2d(3, 4, 7, bias=False), bn1=nn.BatchNorm2d(4)), 4
    for stage, depth in enumerate(depths):
        width = 4 << stage
        blocks = [block(width if index else inputs, width) for index in range(depth)]
        setattr(model, f"layer{stage + 1}", nn.Sequential(*blocks))
        inputs = width
    setattr(model, head, nn.Linear(inputs, classes))
    return model


def scrambled(model):
    """The model, with other values in all of its tensors."""
    with torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.copy_(torch.rand(tensor.shape) * 50 + 1)
    return model


def quietly(function, *args, **kwargs):
    """Call something of torch's that warns of its own deprecation."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*args, **kwargs)


def bits(tensor):
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        return bits(tensor.int_repr()) + bits(tensor.dequantize())
    if tensor.is_nested:
        return b"".join(map(bits, tensor.unbind()))
    if tensor.layout is not torch.strided:
        return bits(tensor.to_dense())
    flat = tensor.resolve_conj().resolve_neg().contiguous().clone().reshape(-1)
    return ctypes.string_at(flat.data_ptr(), flat.nbytes) if flat.numel() else b""


def assert_same(actual, expected, where="value"):
    """Equal bit for bit, through any nest of containers. Modules are compared by their state."""
    if isinstance(actual, nn.Module):
        actual = actual.state_dict()
    if isinstance(expected, nn.Module):
        expected = expected.state_dict()
    if isinstance(expected, torch.Tensor):
        assert isinstance(actual, torch.Tensor), where
        assert (actual.dtype, actual.layout) == (expected.dtype, expected.layout), where
        assert actual.is_nested or actual.shape == expected.shape, where
        assert bits(actual) == bits(expected), where
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected), where
        for index, (a, b) in enumerate(zip(actual, expected)):
            assert_same(a, b, f"{where}[{index}]")
    else:
        assert actual == expected, where


def state_of(target):
    if isinstance(target, dict):
        return {name: state_of(member) for name, member in target.items()}
    return quietly(copy.deepcopy, target.state_dict())


def refused(target, f, error=pc.MismatchError, **options):
    """Load, expecting a refusal that leaves the target bit for bit as it was."""
    before = state_of(target)
    with pytest.raises(error) as caught:
        pc.load_into(target, f, **options)
    assert_same(state_of(target), before)
    assert not caught.value.target_changed
    return caught.value


def paste_fix(error, **names):
    """Run the calls that a diff ends in."""
    calls = re.findall(r"^  load_into\((?:.+|(?:\n      .*)+\n  \))$", str(error), re.MULTILINE)
    assert calls, str(error)
    assert str(error).endswith(calls[-1])
    return [eval(call.strip(), {"load_into": pc.load_into, "error": error, **names}) for call in calls][-1]


def assert_reproduces(model, folder):
    expected = json.loads((folder / "expected.json").read_text())
    output = model.eval()(torch.tensor(expected["input"]).to(next(model.parameters()).device))
    torch.testing.assert_close(output.cpu(), torch.tensor(expected["output"]))


def flip_bit(path, member="data/0", at=0):
    """Damage one record of a torch zip."""
    data = bytearray(Path(path).read_bytes())
    with zipfile.ZipFile(path) as archive:
        start = next(i for i in archive.infolist() if i.filename.endswith("/" + member)).header_offset
    sizes = (int.from_bytes(data[start + n : start + n + 2], "little") for n in (26, 28))
    data[start + 30 + sum(sizes) + at] ^= 1
    Path(path).write_bytes(data)


def environment(**extra):
    folders = {
        str(path.parent) for path in (ROOT / "tests").rglob("test_*.py")
    }  # so that tests can be imported
    path = os.pathsep.join([str(ROOT / "tests"), *sorted(folders), os.environ.get("PYTHONPATH", "")])
    return {**os.environ, "PYTHONPATH": path, **extra}


def python(code, *args, **env):
    """Run code in a new process, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment(**env), timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
