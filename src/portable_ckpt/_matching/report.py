"""What `load_into` and `diff` return."""

import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._core.errors import CheckpointError, public
from .comparison import Mismatch


@public
@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """How a checkpoint fits a target. `str(report)` is the diff, and its truth value is `ok`.

    Keys are given without wrappers, and for a dict target, after their entry's name: `model.fc.bias`.
    Like the result of `load_state_dict`, it unpacks as `(missing_keys, unexpected_keys)`.

    Attributes:
        missing_keys: Keys of the target that the checkpoint lacks.
        unexpected_keys: Keys of the checkpoint that the target lacks.
        mismatched: Keys that cannot be loaded, each with its `file` shape, `model` shape and `cause`. If the outputs
            on the checkpoint's example differ, it has the first layer that differs, or else `"output"`.
        renamed: For each key of the checkpoint that was matched under another name, that name.
        notes: Harmless differences, rules that matched nothing, and what the checkpoint's example has proven.
        extra: The checkpoint's other entries, such as the epoch, on the CPU. One that holds over
            8 MB of tensors is listed but not read, and asking for it raises.
        ignored: Keys of the target that `ignore` left as they were.
        fix: The keyword arguments of the call that the diff ends in, as in `load_into(model, f, **report.fix)`.
            `None` if it ends in none, in several, or in one for only a part of a dict target.
        guess: The same, for a call that loads, but after which the model may compute something else. At most one of
            `fix` and `guess` is set.
        changed: For each setting that differs, such as `"blocks.0.norm.eps"`, its values in the checkpoint and in the
            target. A changed setting does not make `ok` false.
    """

    missing_keys: list[str] = field(default_factory=list)
    unexpected_keys: list[str] = field(default_factory=list)
    mismatched: dict[str, Mismatch] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    extra: Mapping[Any, Any] = field(default_factory=dict)
    _text: str = ""
    ignored: list[str] = field(default_factory=list)
    fix: dict[str, Any] | None = None
    guess: dict[str, Any] | None = None
    changed: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    _values: dict[str, Any] | None = None  # what `diff` has found in the values, for the command line's JSON

    def __getstate__(self) -> dict[str, Any]:
        try:
            pickle.dumps((self.fix, self.guess))
        except Exception:  # it may repeat a process group, or a lambda
            return vars(self) | {"fix": None, "guess": None}
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A report that an earlier release has pickled lacks these fields.
        vars(self).update({"ignored": [], "fix": None, "guess": None, "changed": {}} | state)

    @property
    def ok(self) -> bool:
        """Whether nothing is missing, unexpected or mismatched."""
        return not (self.missing_keys or self.unexpected_keys or self.mismatched)

    def __bool__(self) -> bool:
        return self.ok

    def __iter__(self) -> Iterator[list[str]]:
        return iter((self.missing_keys, self.unexpected_keys))

    def __getitem__(self, index: int) -> list[str]:
        return (self.missing_keys, self.unexpected_keys)[index]

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"<Report: {self._text}>"


@dataclass(frozen=True)
class Unread:
    """Stands for an entry of `extra` that was left in the file."""

    message: str

    def __repr__(self) -> str:
        return "<not read>"


class Extra(Mapping[Any, Any]):
    """The entries of a checkpoint that no target took. Asking for an `Unread` one raises."""

    def __init__(self, entries: dict[Any, Any]) -> None:
        self._entries = entries

    def __getitem__(self, key: Any) -> Any:
        value = self._entries[key]
        if isinstance(value, Unread):
            raise CheckpointError(value.message)
        return value

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return repr(self._entries)
