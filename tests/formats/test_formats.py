"""Every format opens, from every kind of source, and damage never gives a crash or an unknown error."""

import contextlib
import gzip
import io
import json
import os
import pickle
import random
import re
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import portable_ckpt as pc
from portable_ckpt._formats import manifest
from portable_ckpt._formats.draft import Draft
from portable_ckpt._formats.pickling import pickler
from portable_ckpt._formats.torch import torch_zip_writer

from support import DATA, assert_same, flip_bit, linux_only, posix_only, quietly, refused, specimens, tree
from support.specimens import SPECIMENS, saved, scripted, state, tarred, unzipped, zipped

FILES = [name for name in SPECIMENS if "folder" not in name]
ignoring_stand_ins = pytest.mark.filterwarnings("ignore::portable_ckpt.CheckpointWarning")


def data_of(name):
    SPECIMENS[name]("specimen")
    return Path("specimen").read_bytes()


def assert_loads(f):
    model = specimens.model()
    assert pc.load_into(model, f).ok
    assert_same(model, state())


class Unseekable(io.RawIOBase):
    def __init__(self, data):
        self.inner = io.BytesIO(data)

    def readinto(self, buffer):
        return self.inner.readinto(memoryview(buffer)[:100])


@ignoring_stand_ins
@pytest.mark.parametrize("name", SPECIMENS)
def test_specimen_opens_under_a_misleading_name(name):
    SPECIMENS[name]("model.safetensors.gz")
    assert_loads("model.safetensors.gz")
    assert len(pc.inspect("model.safetensors.gz").tensors) == 7
    if "numpy arrays" not in name:
        for options in ({}, {"mmap": True}):
            assert_loads(pc.load("model.safetensors.gz", "cpu", **options))


@pytest.mark.parametrize("name", FILES)
def test_specimen_opens_from_bytes_and_streams(name):
    data = data_of(name)
    offset = io.BytesIO(b"junk" + data)
    offset.seek(4)
    for f in (data, offset, Unseekable(data), gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(data)))):
        assert_loads(f)


@posix_only
def test_a_named_pipe():
    os.mkfifo("pipe")
    writer = threading.Thread(target=pc.save, args=(state(), "pipe"))
    writer.start()
    assert_loads("pipe")
    writer.join()


@ignoring_stand_ins
@pytest.mark.parametrize("name", FILES)
def test_damage_gives_the_right_tensors_or_our_error(name):
    data, rng = data_of(name), random.Random(name)
    checksummed, used = pc.inspect(data).checksummed, len(data.rstrip(b"\0"))
    for attempt in range(120):
        damaged = bytearray(data[: rng.randrange(used)] if attempt % 3 == 0 else data)
        for _ in range(attempt % 3):
            damaged[rng.randrange(used)] ^= rng.randrange(1, 256)
        model = specimens.model()
        try:
            pc.inspect(bytes(damaged))
            pc.load(bytes(damaged), "cpu")
            pc.load_into(model, bytes(damaged))
        except pc.CheckpointError:
            continue
        if checksummed or attempt % 3 == 0:
            assert_same(model, state())


@pytest.mark.parametrize("write", [pc.save, torch.save, lambda obj, f: f.write(specimens.stream(obj))])
def test_two_saves_in_one_file_are_read_one_after_the_other(write):
    with open("two.pt", "wb") as file:
        write({"x": torch.zeros(3)}, file)
        write({"x": torch.ones(3)}, file)
    with open("two.pt", "rb") as file:
        assert [pc.load(file)["x"].sum() for _ in range(2)] == [0, 3]
        with pytest.raises(pc.FormatError, match="at its end"):
            pc.load(file)


def test_the_tar_specimen_is_what_torch_reads():
    data_of("torch tar")
    assert_same(pc.load("specimen"), quietly(torch.load, "specimen", weights_only=False))


def test_a_zip_without_checksums_is_noted_as_unverified():
    data = data_of("torch zip, without checksums")
    assert "unverified" in pc.load_into(specimens.model(), data).notes[0]
    assert "cannot be detected" in str(pc.inspect(data))


def test_more_entries_than_a_plain_zip_can_count():
    pc.save([torch.tensor(n) for n in range(66_000)], "x.pt")
    assert pc.load("x.pt", key=65_999) == 65_999
    assert len(zipfile.ZipFile("x.pt").namelist()) == 66_004


@linux_only
def test_records_beyond_four_gigabytes():
    size = 4 * 2**30 + 64
    huge = torch.zeros(1, dtype=torch.uint8).expand(size)
    layout = torch_zip_writer.zip_of(
        pickler.dump({"huge": torch.empty(size, dtype=torch.uint8), "after": torch.arange(3)}),
        Draft(None, manifest.Manifest()),
    )
    with open("x.pt", "wb") as file:  # our layout, with a hole in place of the huge record's zeros
        for record in layout.records:
            data = b"" if record.nbytes == size else record.payload
            data = data if isinstance(data, bytes) else data.numpy().tobytes()
            file.write(record.seal(zipfile.crc32(data)) + data)
            file.seek(record.nbytes - len(data), os.SEEK_CUR)
        file.write(layout.trailer())
    assert pc.inspect("x.pt").tensors["huge"].shape == huge.shape
    assert (
        pc.load("x.pt", key="after").tolist()
        == torch.load("x.pt", weights_only=True, mmap=True)["after"].tolist()
        == [0, 1, 2]
    )


def test_mmap_maps_privately():
    pc.save(torch.ones(1000), "x.pt")
    pc.load("x.pt", mmap=True).zero_()
    assert pc.load("x.pt").sum() == 1000


class Reduces:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


def test_variables_and_parameters_from_before_0_4():
    data = torch.arange(3.0)
    tensor = Reduces(torch.FloatTensor, (), (quietly(data.storage), 1, (2,), (1,)))
    olds = [
        Reduces(torch.autograd.Variable, (data,), (True, False, None)),
        Reduces(nn.Parameter, (data,), (False, False, None)),
        Reduces(nn.Parameter, (), (tensor, None, None, True, False)),
    ]
    variable, frozen, oldest = pc.load(specimens.stream(olds))
    assert (type(variable), variable.requires_grad, variable.tolist()) == (torch.Tensor, True, [0, 1, 2])
    assert (type(frozen), frozen.requires_grad) == (nn.Parameter, False)
    assert (type(oldest), oldest.requires_grad, oldest.tolist()) == (nn.Parameter, True, [1, 2])


def test_text_and_integers_of_python_2():
    pickled = b"\x80\x02](U\x05caf\xc3\xa9U\x04caf\xe9L12345678901234567890L\nI7\nI01\nS'a\\n'\ne."
    assert pc.load(pickled) == ["café", "café", 12345678901234567890, 7, True, "a\n"]
    assert pc.load(pickled, encoding="bytes")[0] == "café".encode()


@pytest.mark.parametrize("protocol", range(6))
def test_plain_pickles_of_every_protocol(protocol):
    arrays = {"f": np.asfortranarray(np.arange(6.0).reshape(2, 3)), "big": np.arange(3, dtype=">i4")}
    data = quietly(pickle.dumps, {**arrays, "t": torch.ones(2, dtype=torch.bfloat16)}, protocol)
    model = tree(f=torch.zeros(2, 3).double(), big=torch.zeros(3).int(), t=torch.zeros(2).bfloat16())
    pc.load_into(model, data)
    for loaded in (pc.load(data), model.state_dict()):
        assert [loaded[key].tolist() for key in ("f", "big", "t")] == [
            arrays["f"].tolist(),
            [0, 1, 2],
            [1, 1],
        ]


# --- safetensors and the hub


def test_safetensors_round_trips_ties_and_the_package_opens_it():
    def make():
        model = tree(
            embed=nn.Embedding(4, 3), flag=torch.rand(3) > 0.5, head=nn.Linear(3, 4), t=torch.randn(2, 3).t()
        )
        model.head.weight = model.embed.weight
        return model

    source, model = make(), make()
    pc.save(nn.DataParallel(source), "x.safetensors")
    loaded = pc.load("x.safetensors")
    assert list(loaded) == list(source.state_dict())
    assert_same(loaded, source)
    assert loaded["head.weight"].data_ptr() == loaded["embed.weight"].data_ptr()
    assert loaded._metadata == source.state_dict()._metadata
    model.t = model.t.contiguous()
    safetensors.torch.load_model(model, "x.safetensors")
    assert_same(model, source)


def test_safetensors_dtypes_agree_with_the_package():
    names = (
        "float8_e4m3fn",
        "float8_e5m2",
        "bfloat16",
        "float16",
        "float64",
        "int8",
        "int16",
        "int64",
        "uint8",
    )
    tensors = {name: (torch.rand(2, 3) * 9).to(getattr(torch, name)) for name in names}
    tensors |= {"scalar": torch.tensor(1.0), "empty": torch.empty(0, 2)}
    pc.save(tensors, "x.safetensors")
    assert_same(safetensors.torch.load_file("x.safetensors"), tensors)
    assert_same(pc.load(safetensors.torch.save(tensors)), tensors)


@pytest.mark.parametrize(
    "obj",
    [{"w": torch.ones(1), "epoch": 3}, {"epoch": {"w": torch.ones(1)}}, {"epoch": torch.eye(2).to_sparse()}],
)
def test_what_safetensors_cannot_hold_is_named(obj):
    with pytest.raises(pc.CheckpointError, match=r'"epoch".*\.pt'):
        pc.save(obj, "x.safetensors")
    assert not os.listdir()


def rewrite_index(name):
    index = Path("model/model.safetensors.index.json")
    homes = json.loads(index.read_text())["weight_map"]
    index.write_text(json.dumps({"weight_map": homes | {"0.weight": name}}))
    return index


@pytest.mark.parametrize("name", ["../outside", "sub/../../outside", "..\\outside", "ABSOLUTE", "link"])
def test_an_index_cannot_reach_outside_its_folder(name):
    SPECIMENS["Hugging Face folder of safetensors shards"]("model")
    SPECIMENS["safetensors"]("outside")
    if name == "link":
        os.symlink(os.path.abspath("outside"), "model/link")
    index = rewrite_index(os.path.abspath("outside") if name == "ABSOLUTE" else name)
    with pytest.raises(pc.FormatError, match="outside its folder"):
        pc.load(index)


def test_a_missing_or_wrong_shard_is_named():
    SPECIMENS["Hugging Face folder of safetensors shards"]("model")
    Path("model/pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name, cause in (
        ("gone", '"gone" is missing'),
        ("pointer", "LFS"),
    ):
        with pytest.raises(pc.FormatError, match=cause):
            pc.load(rewrite_index(name).parent)
    assert_loads(rewrite_index("model-00002-of-00002.safetensors").parent)  # it is found in the other shard


@posix_only
def test_the_links_of_the_hubs_cache_are_followed():
    snapshot = Path("models--a--b/snapshots/0123")
    snapshot.parent.mkdir(parents=True)
    SPECIMENS["Hugging Face folder of .bin shards"](snapshot)
    Path("models--a--b/blobs").mkdir()
    for number, file in enumerate(list(snapshot.iterdir())):
        file.rename(f"models--a--b/blobs/{number}")
        file.symlink_to(f"../../blobs/{number}")
    assert_loads(snapshot)
    assert_loads(snapshot / "pytorch_model.bin.index.json")


# --- TorchScript and archives


@pytest.mark.parametrize("path", sorted(DATA.glob("torchscript/*.pt")), ids=lambda path: path.stem)
def test_torchscript_of_earlier_generations(path):
    assert {key: t.tolist() for key, t in pc.load(path).items()} == json.loads(
        path.with_suffix(".json").read_text()
    )


def statically_quantized():
    model = nn.Sequential(torch.ao.quantization.QuantStub(), nn.Conv2d(1, 2, 1), nn.Linear(2, 2)).eval()
    model.qconfig = torch.ao.quantization.get_default_qconfig(torch.backends.quantized.engine)
    prepared = torch.ao.quantization.prepare(model)
    prepared(torch.randn(4, 1, 2, 2))
    return torch.ao.quantization.convert(prepared)


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:.*quantize.*deprecated")
@pytest.mark.parametrize("write", [saved, lambda model: scripted(quietly(torch.jit.script, model))])
def test_quantized_models_pickled_whole_or_scripted(write):
    source, model, x = quietly(statically_quantized), quietly(statically_quantized), torch.randn(1, 1, 2, 2)
    assert pc.load_into(model, write(source)).ok
    assert_same(model(x), source(x))
    assert_same(dict(quietly(pc.load, write(source))), source)


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:.*(quantize|jit).*deprecated")
def test_weights_that_only_code_can_recover_are_never_returned_in_part():
    lstm = quietly(torch.ao.quantization.quantize_dynamic, nn.Sequential(nn.BatchNorm1d(2), nn.LSTM(2, 2)))
    frozen = scripted(quietly(lambda: torch.jit.freeze(torch.jit.script(specimens.trained()))))
    for data in (saved(lstm), frozen):
        for verb in (pc.load, lambda f: pc.load_into(specimens.model(), f)):
            with pytest.raises(pc.FormatError, match="weights_only=False"):
                verb(data)
        assert "weights_only=False" in pc.inspect(data).notes[0]
    x = torch.ones(2, 3)
    torch.testing.assert_close(quietly(pc.load, frozen, weights_only=False)(x), specimens.trained()(x))


def test_an_archive_is_a_dict_of_its_checkpoints_one_level_deep():
    assert list(pc.load(specimens.baselines())) == ["policy.pth", "policy.optimizer.pth"]
    inner = zipped({"model.pt": saved(state())})
    with pytest.warns(pc.CheckpointWarning, match=r"deeper.*scaler"):
        assert list(
            pc.load(tarred({"a.pt.gz": gzip.compress(saved(1)), "deeper.zip": inner, "scaler": b"\x80\x02?"}))
        ) == ["a.pt.gz"]
    with pytest.raises(pc.FormatError, match=r'member "b\.pt".*truncated'):
        pc.load(zipped({"a.pt": saved(1), "b.pt": saved(state())[:-100]}))


# --- What is no checkpoint


def npy(save):
    stream = io.BytesIO()
    save(stream, np.ones(3))
    return stream.getvalue()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>Virus scan warning</title>", "HTML page"),
        (b'{"error": "Entry not found"}', "JSON.*Entry not found"),
        (b"<?xml version='1.0'?><Error>AccessDenied</Error>", "XML"),
        (b"404: Not Found", "text.*404"),
        (b"\x08\x08\x12\x07pytorch\x1a\x032.0:", "ONNX"),
        (b"\x89HDF\r\n\x1a\n" + bytes(64), "HDF5"),
        (b"GGUF\x03\0\0\0", "GGUF"),
        (b"\x04\0\0\0\x01\0\0\0\x03\0\0\0V 1", "Lua Torch"),
        (npy(np.save), r"\.npy.*numpy\.load"),
        (npy(np.savez_compressed), r"\.npz"),
        (bytes(4096), "zeros"),
        (gzip.compress(b"<html>"), "gzip.*HTML"),
        (zipped({"notes.txt": b"hello"}), r"notes\.txt"),
        (zipped({"m/archive_format": b"pt2", "m/data/sample_inputs/model.pt": saved(1)}), r"torch\.export"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_checkpoint_is_named(data, cause):
    Path("model.pt").write_bytes(data)
    error = refused(specimens.model(), "model.pt", pc.FormatError)
    assert re.search(rf'"model\.pt": .*{cause}', str(error))
    assert "weights_only" not in str(error)


@pytest.mark.parametrize(
    ("write", "missing"),
    [
        (specimens.stream, "1,000 bytes"),
        (safetensors.torch.save, "1,000 bytes"),
        (saved, r"at least [\d,]+ bytes"),
    ],
)
def test_a_truncated_download_says_how_much_is_missing(write, missing):
    data = write({"x": torch.ones(5000)})
    with pytest.raises(pc.FormatError, match=f"truncated: {missing}"):
        pc.load(data[: -1000 if write is not saved else -2500])


@pytest.mark.parametrize("write", [saved, specimens.stream, pc.save, safetensors.torch.save])
@pytest.mark.parametrize(
    "mangle", [lambda d: d.replace(b"\n", b"\r\n"), lambda d: d.decode(errors="replace").encode()]
)
def test_a_text_mode_transfer_is_named(write, mangle):
    with pytest.raises(pc.FormatError, match="text-mode"):
        pc.load(mangle(write({"x": torch.arange(256, dtype=torch.uint8).repeat(4)})))


def test_a_folder_lists_the_checkpoints_in_it():
    pc.save(1, "run/best.pt")
    pc.save(1, "run/epochs/1.ckpt")
    Path("run/log.txt").write_text("loss")
    with pytest.raises(pc.FormatError, match=r"folder.*: best\.pt, epochs/1\.ckpt\.$"):
        pc.load("run")


def test_a_record_that_is_missing_from_a_torch_zip():
    members = unzipped(saved(state()))
    for name in ("archive/data/1", "archive/version"):
        with pytest.raises(pc.FormatError, match=name.removeprefix("archive/")):
            pc.load(zipped({key: data for key, data in members.items() if key != name}))


def test_the_zip_of_torch_1_4_keeps_its_data_in_another_folder():
    members = {name.replace("/data/", "/tensors/"): data for name, data in unzipped(saved(state())).items()}
    assert_loads(zipped(members))


def test_shards_in_an_archive_are_joined_by_their_index():
    SPECIMENS["Hugging Face folder of .bin shards"]("model")
    assert_loads(tarred({f"m/{path.name}": path.read_bytes() for path in Path("model").iterdir()}))


def test_an_unzipped_checkpoint_never_hides_the_files_beside_it():
    SPECIMENS["torch zip, unzipped into a folder"]("run")
    pc.save(1, "run/best.pt")
    with pytest.raises(pc.FormatError, match=r"best\.pt"):
        pc.load("run")
    with pytest.warns(pc.CheckpointWarning, match=r"best\.pt"):
        pc.load(tarred({"best.pt": saved(1), **unzipped(saved(state()))}))


def test_torchscript_is_verified_even_when_it_is_trusted():
    data_of("TorchScript")
    flip_bit("specimen")
    with pytest.raises(pc.FormatError, match="checksum"):
        pc.load("specimen", weights_only=False)


def test_a_text_pickle_of_a_tuple():
    assert pc.load(pickle.dumps((np.ones(2), 1), 0))[0].tolist() == [1, 1]


@ignoring_stand_ins
def test_no_damage_to_a_zips_directory_hides_its_byte_order():
    data = specimens.big_endian()
    for position in range(data.index(b"PK\x01\x02"), len(data)):
        for value in (data[position] ^ 1, ord("/"), 60):
            with contextlib.suppress(pc.FormatError):
                assert_same(pc.load(data[:position] + bytes([value]) + data[position + 1 :]), state())


class LinearPackedParams(nn.Module):
    """As torch 1.4 to 1.6 scripted it."""

    def __init__(self, weight, bias):
        super().__init__()
        self.weight, self.bias = weight, bias

    @torch.jit.export
    def __getstate__(self):
        return self.weight, self.bias, self.training, torch.qint8

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, torch.Tensor, bool, int]):
        self.weight, self.bias, self.training = state[0], state[1], state[2]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*(quantize|jit).*deprecated")
def test_packed_parameters_that_were_scripted_as_a_tuple():
    weight, bias = torch.quantize_per_tensor(torch.rand(2, 3), 0.1, 0, torch.qint8), torch.rand(2)
    data = scripted(quietly(torch.jit.script, tree(packed=LinearPackedParams(weight, bias))))
    assert_same(pc.load(data), {"packed.dtype": torch.qint8, "packed._packed_params": (weight, bias)})


@pytest.mark.parametrize("compress", [0, 3, "gzip", "xz"])
def test_joblibs_files(compress):
    arrays = {
        "counts": np.arange(6).reshape(2, 3).T,
        "names": np.array(["a", None]),
        "text": np.array(["ab"]),
    }
    with specimens.tagged("cuda:3"):
        quietly(pytest.importorskip("joblib").dump, {"model": state(), **arrays}, "x", compress)
    loaded = pc.load("x")
    assert_same(loaded["model"], state())
    assert {name: loaded[name].tolist() for name in arrays} == {k: v.tolist() for k, v in arrays.items()}


@pytest.mark.parametrize("padding", [b"\0" * 8, b" " * 3])
def test_safetensors_with_padding_is_refused_as_by_its_own_library(padding):
    data = safetensors.torch.save(state()) + padding
    with pytest.raises(safetensors.SafetensorError):
        safetensors.torch.load(data)
    with pytest.raises(pc.FormatError, match=f"{len(padding)} bytes longer than its header"):
        pc.load(data)
