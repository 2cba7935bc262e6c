"""`inspect`."""

import io

import pytest
import torch

import portable_ckpt as pc

from support import (
    SAMPLES,
    quietly,
)
from support.specimens import SPECIMENS, saved, stream


def test_inspect():
    summary = pc.inspect(SAMPLES / "py37-torch1.7.1" / "training.pth.tar")
    assert (summary.format, summary.checksummed, summary.wrappers) == ("torch zip", True, ("module",))
    assert (summary.entries["epoch"], summary.entries["state_dict"]) == ("3", "OrderedDict, 11 tensors")
    assert summary.tensors["state_dict.module.conv.weight"] == ((4, 3, 3, 3), torch.float32, "cuda:1", 432)
    assert summary.dtypes[torch.int64] == 1
    assert "state_dict.module.conv.weight" in str(summary)
    with pytest.raises(AttributeError):
        summary.format = ""
    whole = pc.inspect(SAMPLES / "py27-torch1.0.0" / "dp_whole_model.pkl")
    assert (whole.wrappers, dict(whole.devices), "__main__.Net" in whole.classes) == (
        ("DataParallel",),
        {"cuda:0": 11},
        True,
    )


@pytest.mark.parametrize("write", [pc.save, saved, stream])
def test_inspect_reads_only_the_index(write):
    class Counting(io.BytesIO):
        count = 0

        def read(self, size=-1):
            self.count += len(data := super().read(size))
            return data

    file = Counting(write({"x": torch.zeros(4_000_000)}))
    assert pc.inspect(file).nbytes == 16_000_000
    assert 0 < file.count < 300_000


@pytest.mark.skipif(torch.cuda.is_available(), reason="it describes a machine with no GPU")
@pytest.mark.parametrize("name", [*SPECIMENS, *sorted(SAMPLES.glob("py*/*.p*"))], ids=lambda n: str(n)[-45:])
def test_inspect_knows_whether_torch_would_open_it(name):
    path = "specimen" if name in SPECIMENS else name
    SPECIMENS.get(name, str)(path)
    try:
        quietly(torch.load, path, weights_only=True)
        opens = True
    except Exception:
        opens = False
    assert (pc.inspect(path).torch_refusal is None) == opens
