"""The `portable-ckpt` command. Torch is imported only once a command runs, so that `--help` is quick."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import io
import json
import math
import os
import sys
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ._core.errors import CheckpointError, FormatError, counted, is_damage, listing, printable
from ._version import __version__

if TYPE_CHECKING:
    from ._matching.rules import Rules

__all__ = ["main"]

_FINE, _DIFFERS, _TROUBLE = 0, 1, 2
_LISTED = 20


class _Result(NamedTuple):
    """A command's exit status, and its output in both forms."""

    status: int
    lines: list[str]
    data: Any  # for --json


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Returns 0 if all is fine, 1 if files differ or are damaged, and 2 for other trouble."""
    options = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    stream = sys.stdout
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch")  # such as that numpy is not installed
        try:
            result: _Result = options.run(options)
        except (CheckpointError, OSError, ImportError, ValueError) as error:
            status = _DIFFERS if is_damage(error) else _TROUBLE
            result = _Result(
                status, f"portable-ckpt: {_explained(error)}".splitlines(), {"error": _explained(error)}
            )
            stream = sys.stdout if options.json else sys.stderr
        except KeyboardInterrupt:
            return 130
    try:
        text = (
            json.dumps(result.data, indent=2)
            if options.json
            else "\n".join(printable(x, 2000) for x in result.lines)
        )
        print(text, file=stream, flush=True)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    return result.status


def _explained(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def _pair(text: str) -> str:
    if "=" not in text.replace("[=]", ""):
        raise argparse.ArgumentTypeError(
            f"expected OLD=NEW or GLOB=HOW, such as backbone.= to remove a prefix, not {text!r}"
        )
    return text


def _rules(options: argparse.Namespace) -> Rules:
    from ._matching.fix import parse_flag
    from ._matching.rules import Rules

    rename: Any = dict(map(parse_flag, options.rename))
    adapt: Any = dict(map(parse_flag, options.adapt))
    if len(rename) + len(adapt) < len({*options.rename}) + len({*options.adapt}):
        raise ValueError("Two rules have the same left side. Only one can apply.")
    if any(not isinstance(pattern, str) for pattern in adapt):
        raise ValueError("--adapt takes one glob. Repeat it for more.")
    return Rules(rename, options.ignore, adapt)


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(options := json.loads(text), dict):
            return options
    raise argparse.ArgumentTypeError(f'expected a JSON object, such as {{"anon": true}}, not {text!r}')


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="portable-ckpt",
        description="Look into PyTorch checkpoints, without their model's code and without running theirs.",
        epilog="Exit status: 0 fine, 1 differs or damaged, 2 trouble.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("--json", action="store_true", help="print JSON, errors included")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Any, summary: str, *, rules: bool = False) -> argparse.ArgumentParser:
        sub = commands.add_parser(run.__name__.strip("_"), help=summary, description=summary)
        sub.set_defaults(run=run)
        sub.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON, errors included"
        )
        sub.add_argument(
            "--storage-options", type=_json_object, metavar="JSON", help="for fsspec, if a file is a URL"
        )
        if rules:
            sub.add_argument(
                "--key", action="append", default=[], help="use only this entry; repeat to go deeper"
            )
            sub.add_argument(
                "--rename",
                action="append",
                default=[],
                type=_pair,
                metavar="OLD=NEW",
                help="replace a prefix; * stands for whole segments, and 'A + B=C' concatenates",
            )
            sub.add_argument(
                "--adapt",
                action="append",
                default=[],
                type=_pair,
                metavar="GLOB=HOW",
                help="transpose these keys; for diff also overlap or reshape",
            )
            sub.add_argument(
                "--ignore", action="append", default=[], metavar="GLOB", help="leave out these keys"
            )
        return sub

    command(_inspect, "show what a checkpoint, or the folder of a Run, holds").add_argument("file")
    diff = command(_diff, "compare the keys and shapes of two checkpoints", rules=True)
    diff.add_argument("a")
    diff.add_argument("b")
    diff.add_argument("--values", action="store_true", help="also show which values differ, and by how much")
    convert = command(_convert, "rewrite any checkpoint as a portable .pt or .safetensors", rules=True)
    convert.add_argument("source", metavar="IN")
    convert.add_argument("destination", metavar="OUT")
    convert.add_argument("--dtype", help="cast floating-point weights, such as to bfloat16")
    convert.add_argument("--force", action="store_true", help="replace OUT if it exists")
    verify = command(_verify, "check checksums and structure")
    verify.add_argument("files", nargs="+", metavar="FILE")
    verify.add_argument("--finite", action="store_true", help="also find NaN and infinity")
    return parser


def _shows_progress() -> bool:
    return sys.stderr.isatty() and importlib.util.find_spec("tqdm") is not None


def _shown(file: str) -> str:
    from ._storage.opening import is_url
    from ._storage.remote import shown

    return shown(file) if is_url(file) else file


def _cut(lines: list[str]) -> list[str]:
    if len(lines) <= _LISTED:
        return lines
    return [*lines[:_LISTED], f"  and {len(lines) - _LISTED:,} more: see --json"]


def _inspect(options: argparse.Namespace) -> _Result:
    from ._commands.inspect import inspect
    from ._run import run_folder as run

    def name(dtype: Any) -> str:
        return str(dtype).removeprefix("torch.")

    if rows := run.checkpoints_in(options.file, options.storage_options):
        return _Result(_FINE, run.as_table(rows), {"checkpoints": rows})
    summary = inspect(options.file, storage_options=options.storage_options)
    data = {
        field.name: getattr(summary, field.name)
        for field in dataclasses.fields(summary)
        if field.name[0] != "_"
    } | {
        "entries": {str(key): text for key, text in summary.entries.items()},
        "tensors": {
            key: info._asdict() | {"dtype": name(info.dtype)} for key, info in summary.tensors.items()
        },
        "dtypes": {name(dtype): count for dtype, count in summary.dtypes.items()},
        "devices": dict(summary.devices),
        "metadata": dict(summary.metadata),
    }
    return _Result(_FINE, str(summary).splitlines(), data)


def _diff(options: argparse.Namespace) -> _Result:
    from ._commands.diff import compare, with_values
    from ._commands.verify import spelled_key
    from ._formats.checkpoint import open_checkpoint
    from ._matching.fix import Call
    from ._storage.opening import printable_path

    a, b, remote, rules = options.a, options.b, options.storage_options, _rules(options)
    key = spelled_key([b, a], tuple(options.key), remote)
    given = {
        name: value for name, value in {"values": options.values, "storage_options": remote}.items() if value
    }
    call = Call("diff", [printable_path(a) or "URL_A", printable_path(b) or "URL_B"], given, shell=True)
    with (
        open_checkpoint(b, embedded=True, storage_options=remote) as second,
        open_checkpoint(a, embedded=True, storage_options=remote) as first,
    ):
        report, found = compare(first, second, key, rules, call)
    names = ("missing_keys", "unexpected_keys", "renamed", "ignored", "notes", "changed")
    data: dict[str, Any] = {name: getattr(report, name) for name in names}
    data["mismatched"] = {name: why._asdict() for name, why in report.mismatched.items()}
    for name, advised in (("fix", report.fix), ("guess", report.guess)):
        flags = dataclasses.replace(call, options=advised or {}).flags()
        words = [flag if value is None else f"{flag}={value}" for flag, value in flags]
        data[name] = None if advised is None else words
    if options.values:
        report = with_values(report, found)
        # JSON has no infinity, which stands for a difference from NaN or infinity.
        data["values"] = {
            name: {
                "differing": x.differing,
                "total": math.prod(x.shape),
                "largest": x.largest if math.isfinite(x.largest) else None,
            }
            for name, x in found.ranked().items()
        }
        data |= {"entries": found.entries, "not_compared": found.not_compared}
    return _Result(_FINE if report.ok else _DIFFERS, str(report).split("\n"), {"ok": report.ok, **data})


def _convert(options: argparse.Namespace) -> _Result:
    from ._commands.convert.api import convert
    from ._core.compat import DTYPES
    from ._transfer.publishing import exists

    floats = {name: dtype for name, dtype in DTYPES.items() if dtype.is_floating_point}
    floats |= {"fp32": floats["float32"], "fp16": floats["float16"], "bf16": floats["bfloat16"]}
    if options.dtype is not None and options.dtype.removeprefix("torch.") not in floats:
        raise ValueError(
            f"--dtype {options.dtype} is no floating-point dtype. Choose from: {listing(floats, 30)}."
        )
    destination = _shown(options.destination)
    if options.destination.lower().endswith(("/", ".onnx", ".gguf", ".h5", ".npz")):
        raise ValueError(
            f"OUT is a file in torch's format, or one ending in .safetensors, not {destination}."
        )
    if not options.force and exists(options.destination, options.storage_options):
        raise CheckpointError(f"{destination} exists. Pass --force to replace it.")
    done = convert(
        options.source,
        options.destination,
        key=tuple(options.key),
        rules=_rules(options),
        dtype=options.dtype and floats[options.dtype.removeprefix("torch.")],
        progress=_shows_progress(),
        storage_options=options.storage_options,
    )
    lines = [f"Wrote {counted(done.tensors, 'tensor')} to {destination}."]
    lines += _cut([f"  left out {name}: {why}" for name, why in done.left_out.items()])
    return _Result(
        _FINE, lines + [f"  note: {note}" for note in done.notes], {"file": destination, **vars(done)}
    )


def _verify(options: argparse.Namespace) -> _Result:
    from ._commands.verify import verify

    status, lines, data = _FINE, [], []
    for file in options.files:
        try:
            found = verify(
                file,
                finite=options.finite,
                progress=_shows_progress(),
                storage_options=options.storage_options,
            )
        except (CheckpointError, OSError, ImportError, ValueError) as error:
            unsound = isinstance(error, FormatError) and (is_damage(error) or not os.path.isdir(file))
            status = max(status, _DIFFERS if unsound else _TROUBLE)
            lines += _explained(error).splitlines()
            data.append({"file": _shown(file), "ok": False, "error": _explained(error)})
            continue
        status = max(status, _DIFFERS if found.not_finite else _FINE)
        caveat = "" if found.checksummed else "; it has no checksums, so a changed value cannot be detected"
        lines.append(
            f"{_shown(file)}: {'not finite' if found.not_finite else 'ok'}, {counted(found.tensors, 'tensor')}{caveat}"
        )
        lines += _cut([f"  {name}: {count:,} NaN or infinite" for name, count in found.not_finite.items()])
        lines += [f"  note: {note}" for note in found.notes]
        data.append({"file": _shown(file), "ok": not found.not_finite, **vars(found)})
    return _Result(status, lines, {"ok": status == _FINE, "files": data})
