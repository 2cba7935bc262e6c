"""The errors, the warning, and the few helpers that word them."""

from __future__ import annotations

import contextlib
import enum
import importlib
import itertools
import logging
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterable
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from .._matching.report import Report

_Class = TypeVar("_Class", bound=type)

log = logging.getLogger("portable_ckpt")

USE_A_GROUP = "Call save on every rank, with group=torch.distributed.group.WORLD."


def public(cls: _Class) -> _Class:
    """Make tracebacks and users' pickles spell a class by its public name, which never moves."""
    cls.__module__ = "portable_ckpt"
    return cls


@public
class CheckpointError(RuntimeError):
    """The base of this library's errors.

    Attributes:
        target_changed: Whether `load_into` left its target different from how it found it.
    """

    target_changed: bool = False

    # Inner code gives only the cause. Code further out adds these facts, and `__str__` makes the message.
    _ranks = ""  # the ranks that failed, as in "rank 1"
    _file = ""  # the file that could not be read
    _outcome = ""  # what became of the target
    _needs_trust = False  # whether the call failed because it would not run the file's code
    _is_refusal = False  # whether a load has raised it before changing anything, and has said so in the cause

    def __str__(self) -> str:
        ranks = f"Failed on {self._ranks}: " if self._ranks else ""
        file = f"Cannot read {self._file}: " if self._file else ""
        outcome = f" {self._outcome}" if self._outcome else ""
        # A diff has many lines, and ends in its fix, so the outcome goes on the first line.
        first, newline, rest = super().__str__().partition("\n")
        return f"{ranks}{file}{first}{outcome}{newline}{rest}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    @property
    def args(self) -> tuple[Any, ...]:
        """The whole message, for code that logs or rewrites `args[0]`."""
        return (str(self),) if self._ranks or self._file or self._outcome else super().args

    @args.setter
    def args(self, args: tuple[Any, ...]) -> None:
        self._ranks = self._file = self._outcome = ""
        super().__init__(*args)


class Fault(enum.Enum):
    """What a `FormatError` says about its file. It is no subclass, so that a traceback shows the public name."""

    FOREIGN = enum.auto()  # the file never was a checkpoint that this library opens
    EMPTY = enum.auto()  # the file has no bytes, or the stream has no more
    DAMAGED = enum.auto()
    MAY_BE_SOUND = enum.auto()  # the file is over a limit, of a later version, or being written


@public
class FormatError(CheckpointError):
    """The file is damaged, is over a limit, or is no checkpoint."""

    _fault = Fault.FOREIGN


@public
class DeviceError(CheckpointError):
    """The requested device is absent, or contradicts the model or the process group."""


@public
class MismatchError(CheckpointError):
    """The checkpoint does not fit the target.

    Attributes:
        report: The `Report` of what differs.
    """

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report: Report = report


@public
class CheckpointWarning(UserWarning):
    """The call succeeded, but its result may not be what the caller expects."""


def needs_trust(message: str) -> CheckpointError:
    error = CheckpointError(message)
    error._needs_trust = True
    return error


def _format_error(fault: Fault, cause: str) -> FormatError:
    error = FormatError(cause)
    error._fault = fault
    return error


def damaged(cause: str) -> FormatError:
    advice = "Copy or download it again, or use an earlier checkpoint."
    return _format_error(Fault.DAMAGED, f"it is damaged: {cause}. {advice}")


def truncated(missing: int | None = None, *, at_least: bool = False) -> FormatError:
    amount = "its end is" if missing is None else f"{'at least ' if at_least else ''}{missing:,} bytes are"
    return _format_error(Fault.DAMAGED, f"it is truncated: {amount} missing. Copy or download it again.")


def empty() -> FormatError:
    return _format_error(
        Fault.EMPTY,
        "it is empty. If it is a stream, it is at its end: seek back, and note that one which cannot seek is "
        "read to its end by the first load. Otherwise, save or download it again.",
    )


def unreadable_here(cause: str) -> FormatError:
    """For a file that another call, or another release, may well read."""
    return _format_error(Fault.MAY_BE_SOUND, cause)


def changed_while_read() -> FormatError:
    return unreadable_here("it changed while it was being read. Try again once its writer has finished.")


def within(error: FormatError, where: str) -> FormatError:
    """The error of one part of a checkpoint, as an error of the whole."""
    return _format_error(error._fault, f"{where}: {error}")


def is_damage(error: object) -> bool:
    return isinstance(error, FormatError) and error._fault is Fault.DAMAGED


def may_be_sound(error: object) -> bool:
    """Whether an error leaves open that its file is a sound checkpoint."""
    return isinstance(error, FormatError) and error._fault is Fault.MAY_BE_SOUND


def facts_of(error: CheckpointError) -> dict[str, Any]:
    """What another error of the same public class needs, beside the cause, to say the same."""
    names = ("target_changed", "_ranks", "_file", "_outcome", "_is_refusal", "_fault", "report")
    return {name: getattr(error, name) for name in names if hasattr(error, name)}


def warn(message: str) -> None:
    """Warn at the nearest line outside this package, however deep the call is."""
    warnings.warn(message, CheckpointWarning, stacklevel=_caller()[1])


def warn_from_here() -> Callable[[str], None]:
    """A `warn` for another thread to call later. It points at the line that `warn` would point at now."""
    frame, _ = _caller()
    where = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__")
    return lambda message: warnings.warn_explicit(message, CheckpointWarning, *where)


def _caller() -> tuple[FrameType, int]:
    """The nearest frame outside this package, and its `stacklevel` for the function that asks."""
    inside = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(inside):
        frame, level = frame.f_back, level + 1
    return frame, level


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{purpose} needs {package}, which comes with the "{extra}" extra of portable_ckpt. '
            f"Install it with: pip install {package}"
        ) from error


def printable(text: str, width: int = 200) -> str:
    """Make a name from a file fit to print: one line, of bounded length, with no control characters."""
    if len(text) > width:
        text = f"{text[: width // 2]}...{text[-width // 2 :]}"
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def quoted(name: object) -> str:
    return f'"{printable(str(name))}"'


def dotted(path: Iterable[object]) -> str:
    return ".".join(map(str, path))


def listing(names: Collection[Any], limit: int = 6) -> str:
    shown = ", ".join(printable(str(name)) for name in itertools.islice(names, limit))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def shortened(lines: list[str], limit: int = 20) -> list[str]:
    return lines if len(lines) <= limit else [*lines[:limit], f"  and {len(lines) - limit:,} more"]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def summarised(error: BaseException) -> str:
    """One line for an error that came from code that is not ours."""
    return printable(" ".join(f"{type(error).__name__}: {error}".split()), 300)


def as_size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 1000:
            return f"{nbytes:,.{0 if unit == 'B' else 1}f} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"
