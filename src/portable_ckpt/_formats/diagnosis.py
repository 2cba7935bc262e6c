"""Naming what a file is when it is no checkpoint, and what to do about it."""

from __future__ import annotations

import re
from collections.abc import Collection

from .._core.errors import FormatError, empty, printable, quoted
from .._core.tree import Source

_AGAIN = "Download it again from the direct link, signed in if need be."
_UNPACK = "Unpack it, and load the result."
_NUMPY = "Read it with numpy.load; load_into also takes a dict of arrays."
_SIGNATURES = [
    (rb"version https://git-lfs", "a Git LFS pointer, not the file itself. Run `git lfs pull`."),
    (
        rb"(/|\.git/|\.\./)[\w./]*annex/objects/",
        "a git-annex pointer, not the file itself. Run `git annex get`.",
    ),
    (rb"(?i)(\xef\xbb\xbf)?\s*(<!doctype html|<html|<head|<body|<!--)", f"an HTML page. {_AGAIN}"),
    (rb"\s*<(\?xml|Error>)", f"an XML page, probably an error from a server. {_AGAIN}"),
    (rb"\x89HDF\r?\n", "an HDF5 file, as Keras writes. Read it with h5py."),
    (rb"GGUF", "a GGUF file, for llama.cpp. Read it with the gguf package, or get the model's safetensors."),
    (rb"\x93NUMPY", f"a numpy .npy file. {_NUMPY}"),
    (
        rb"(?s)[\x03\x04]\0\0\0\x01\0\0\0|[34]\n1\n",
        "a Lua Torch (.t7) file. Read it with the torchfile package.",
    ),
    (rb"(?s).{4}PTMF", "a mobile model in flatbuffer form. Load the TorchScript file that it was made from."),
    (rb"(?s).{4}ET\d\d", "an ExecuTorch program. Load the checkpoint that it was exported from."),
    (rb"(?s).{4}TFL3", "a TensorFlow Lite model. Load the checkpoint that it was converted from."),
    (
        rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]",
        "an ONNX model. Run it with onnxruntime, or read it with onnx.",
    ),
    (rb"\x28\xb5\x2f\xfd", f"compressed with zstd. {_UNPACK}"),
    (rb"\x04\x22\x4d\x18", f"compressed with lz4. {_UNPACK}"),
    (rb"\]\0\0", f"compressed with LZMA, as joblib may write. {_UNPACK}"),
    (rb"7z\xbc\xaf|Rar!", f"a 7z or RAR archive. {_UNPACK}"),
    (
        rb"\0{64}",
        "filled with zeros at its start, as an interrupted download or a crash leaves a file. Copy it again.",
    ),
]
# One line that starts as a path does, or one word with a slash or a suffix.
_LINK = re.compile(rb"(\.{0,2}/[^\r\n]+|[\w\x80-\xff@+=()./-]+(/[\w\x80-\xff@+=().-]+|\.[a-z]\w+))\r?\n?")


def of_unknown(source: Source) -> FormatError:
    head = source.read(0, 1024)
    if not head:
        return empty()
    for pattern, description in _SIGNATURES:
        if re.match(pattern, head):
            return FormatError(f"it is {description}")
    if mangled := of_transfer(source):
        return mangled
    text = " ".join(head.decode("utf-8-sig", errors="replace")[:120].split())
    if text.isprintable() and "\ufffd" not in text and b"\0" not in head:
        if _LINK.fullmatch(head):
            target = quoted(head.decode(errors="replace").strip())
            return FormatError(
                f"it holds only the path {target}, so it seems to be a symbolic link that Git has checked out as "
                "text. Load that path, which is relative to this file's folder, or check the file out again after "
                "`git config core.symlinks true`."
            )
        kind = "JSON" if text[:1] in ("{", "[") else "text"
        return FormatError(
            f"it is {kind}, perhaps an error from a server, and begins: {printable(text)}\n{_AGAIN}"
        )
    return FormatError(
        f"it is no checkpoint of a known format; it begins {head[:8].hex(' ')}. Check the path."
    )


def of_transfer(source: Source) -> FormatError | None:
    """Binary data that was handled as text."""
    data = source.read(0, 1 << 20)
    line_feeds = data.count(b"\n")
    if b"\0" not in data:
        return None
    if line_feeds >= 2 and line_feeds == data.count(b"\r\n"):
        change = "line endings were converted"
    elif data.startswith((b"\xff\xfeP\0K\0", b"\xc2\x80\x02")) or data.count("\ufffd".encode()) >= 8:
        change = "bytes were encoded as characters"
    else:
        return None
    return FormatError(
        f"it was mangled by a text-mode transfer: its {change}. Copy it again in binary mode; in Git, mark it "
        "as binary in .gitattributes."
    )


def of_archive(names: Collection[str]) -> FormatError | None:
    """Archives that would otherwise yield nothing, or something other than their weights."""
    short = {name.partition("/")[2] for name in names}
    if names and all(name.endswith(".npy") for name in names):
        return FormatError(f"it is a numpy .npz file. {_NUMPY}")
    if ".data/extern_modules" in short:
        return FormatError(
            "it is a torch.package, which holds code. If you trust it, use torch.package.PackageImporter."
        )
    if "model.weights.h5" in names:
        return FormatError("it is a Keras model, with HDF5 weights. Read it with keras.")
    return None
