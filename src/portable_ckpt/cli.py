"""The `portable-ckpt` command. Torch is imported only once a command runs, so that `--help` is quick."""

from __future__ import annotations

import argparse
import contextlib
import contextvars
import importlib.util
import io
import json
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import portable_ckpt as pc

from ._core.errors import CheckpointError, FormatError, is_damage, listing, printable
from ._version import __version__

__all__ = ["main"]

_FINE, _DIFFERS, _TROUBLE = 0, 1, 2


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
        warnings.showwarning = lambda message, *_: print(f"portable-ckpt: {message}", file=sys.stderr)
        try:
            result = contextvars.copy_context().run(_run_in_shell, options)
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


def _run_in_shell(options: argparse.Namespace) -> _Result:
    from ._matching.fix import IN_SHELL

    IN_SHELL.set(True)
    result: _Result = options.run(options)
    return result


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


def _rules(options: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments that `diff` and `convert` share."""
    from ._matching.fix import parse_flag

    rename: Any = dict(map(parse_flag, options.rename))
    adapt: Any = dict(map(parse_flag, options.adapt))
    if len(rename) + len(adapt) < len({*options.rename}) + len({*options.adapt}):
        raise ValueError("Two rules have the same left side. Only one can apply.")
    if any(not isinstance(pattern, str) for pattern in adapt):
        raise ValueError("--adapt takes one glob. Repeat it for more.")
    return {
        "key": tuple(options.key) or None,
        "rename": rename,
        "ignore": options.ignore,
        "adapt": adapt,
        "storage_options": options.storage_options,
    }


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
                "--key",
                action="append",
                default=[],
                help="use only this entry, such as model.encoder; repeat to go deeper",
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


def _inspect(options: argparse.Namespace) -> _Result:
    from ._steps.latest import run_at
    from ._steps.run_folder import as_table, checkpoints_in

    run = run_at(options.file, options.storage_options)
    rows = checkpoints_in(run) if run else []
    try:
        summary = pc.inspect(options.file, storage_options=options.storage_options)
    except FormatError:
        if not rows:
            raise
        return _Result(_FINE, as_table(rows), {"checkpoints": rows})  # which says why none is sound
    lines, data = str(summary).splitlines(), _summary_as_json(summary)
    if rows:
        return _Result(_FINE, [*as_table(rows), "", *lines], {"checkpoints": rows, **data})
    return _Result(_FINE, lines, data)


def _summary_as_json(summary: pc.Summary) -> dict[str, Any]:
    from ._core.compat import dtype_name

    return {name: value for name, value in vars(summary).items() if name[0] != "_"} | {
        "entries": {str(key): text for key, text in summary.entries.items()},
        "tensors": {
            key: info._asdict() | {"dtype": dtype_name(info.dtype)} for key, info in summary.tensors.items()
        },
        "dtypes": {dtype_name(dtype): count for dtype, count in summary.dtypes.items()},
        "devices": dict(summary.devices),
        "metadata": dict(summary.metadata),
    }


def _diff(options: argparse.Namespace) -> _Result:
    from ._matching.fix import Call

    report = pc.diff(options.a, options.b, values=options.values, **_rules(options))
    names = ("ok", "missing_keys", "unexpected_keys", "renamed", "ignored", "notes", "changed")
    data: dict[str, Any] = {name: getattr(report, name) for name in names}
    values = report._values or {}
    unequal = {*values.get("values", ()), *values.get("entries", ())}
    data["mismatched"] = {
        name: why._asdict() for name, why in report.mismatched.items() if name not in unequal
    }
    for name, advised in (("fix", report.fix), ("guess", report.guess)):
        flags = Call("diff", (), advised or {}).flags()
        words = [flag if value is None else f"{flag}={value}" for flag, value in flags]
        data[name] = None if advised is None else words
    return _Result(_FINE if report.ok else _DIFFERS, str(report).split("\n"), data | values)


def _convert(options: argparse.Namespace) -> _Result:
    from ._core.compat import DTYPES

    floats = {name: dtype for name, dtype in DTYPES.items() if dtype.is_floating_point}
    floats |= {"fp32": floats["float32"], "fp16": floats["float16"], "bf16": floats["bfloat16"]}
    if options.dtype is not None and options.dtype.removeprefix("torch.") not in floats:
        raise ValueError(
            f"--dtype {options.dtype} is no floating-point dtype. Choose from: {listing(floats, 30)}."
        )
    done = pc.convert(
        options.source,
        options.destination,
        dtype=options.dtype and floats[options.dtype.removeprefix("torch.")],
        force=options.force,
        progress=_shows_progress(),
        **_rules(options),
    )
    return _Result(_FINE, str(done).split("\n"), vars(done))


def _verify(options: argparse.Namespace) -> _Result:
    from ._commands.verify import steps_at
    from ._storage.opening import name_of

    status, lines, data = _FINE, [], []
    remote = options.storage_options
    for file in (path for each in options.files for path in steps_at(each, remote).values() or [each]):
        try:
            found = pc.verify(file, options.finite, progress=_shows_progress(), storage_options=remote)
        except (CheckpointError, OSError, ImportError, ValueError) as error:
            unsound = isinstance(error, FormatError) and (is_damage(error) or not os.path.isdir(file))
            status = max(status, _DIFFERS if unsound else _TROUBLE)
            lines += _explained(error).splitlines()
            data.append({"file": name_of(file), "ok": False, "error": _explained(error)})
            continue
        status = max(status, _FINE if found.ok else _DIFFERS)
        lines += str(found).split("\n")
        data.append(
            {"ok": found.ok} | {name: value for name, value in vars(found).items() if name != "steps"}
        )
    return _Result(status, lines, {"ok": status == _FINE, "files": data})
