"""Checkpoints that show whether they are whole, and which save wrote them."""

import torch

import portable_ckpt as pc


def version(number, size=1_100_000):
    return {"number": number, "a": torch.full((size,), float(number)), "b": torch.full((9,), float(number))}


def read_version(path="x.pt"):
    state = pc.load(path)
    assert state["a"].min() == state["a"].max() == state["b"][0] == state["number"]
    return state["number"]
