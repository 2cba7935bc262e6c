"""Tensors that show no memory, as on XLA. torch's own `lazy` device has them, once a process has started it."""

import pytest
import torch
from torch import nn

import portable_ckpt as pc

from support import Net, assert_same, python, scrambled
from support.routes import WRITERS, new_name


def on_the_lazy_device():
    def trained(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for parameter in model.parameters():
            optimizer.state[parameter]["momentum_buffer"] = parameter.detach() * 2
        return {"model": model, "optimizer": optimizer}

    def on_cpu(state):
        return {name: tensor.cpu() for name, tensor in state.items()}

    original = scrambled(Net())
    pc.load_into(source := Net().to("lazy"), original.state_dict())
    for writer in (each for each in WRITERS.values() if not each.in_group):
        writer.write(source, path := new_name(writer.suffix))
        assert_same(pc.load(path), original)
        pc.load_into(target := Net().to("lazy"), path)
        assert_same(on_cpu(target.state_dict()), original)
        assert pc.diff(target, path).ok
    pc.load_into(model := Net().half(), source.state_dict())
    assert_same(model, original.half())

    pc.load_into(state := trained(Net().to("lazy")), pc.save(trained(source)))
    buffer = state["optimizer"].state[state["model"].head.bias]["momentum_buffer"]
    assert (buffer.device.type, buffer.tolist()) == ("lazy", (source.head.bias * 2).tolist())

    marked = torch.ones(2).to("lazy")
    marked.note = 1
    loaded = pc.load(pc.save([marked, nn.Parameter(marked)]))
    assert (loaded[0].note, type(loaded[1]), loaded[0].tolist(), loaded[1].tolist()) == (
        1,
        nn.Parameter,
        [1, 1],
        [1, 1],
    )


def test_they_are_copied_through_the_cpu():
    pytest.importorskip("torch._lazy.ts_backend")
    python("""
        import torch._lazy.ts_backend, test_without_storage
        torch._lazy.ts_backend.init()
        test_without_storage.on_the_lazy_device()
    """)
