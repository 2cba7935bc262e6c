"""`verify`: checking a file's checksums and structure, and looking for NaN a piece of a tensor at a time."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from .._building.naming import named_tensors
from .._building.values import ValueLoader
from .._core.errors import Fault, FormatError, counted, is_damage, printable, shortened
from .._core.limits import Limits
from .._core.tree import CompositeRef, blobs_in
from .._formats.checkpoint import open_checkpoint
from .._steps.latest import path_in, run_at
from .._storage.opening import Readable, name_of
from .._storage.progress import ProgressOption, reporting
from .._storage.remote import StorageOptions
from .values import numbers


@dataclass(frozen=True, repr=False)
class Verification:
    """What `verify` has found in a sound checkpoint. Print it to read it. Its truth value is `ok`.

    For the folder of a `Run`, it describes the first checkpoint that is not finite, or else the latest.

    Attributes:
        file: The checkpoint's path.
        tensors: How many tensors it holds.
        checksummed: Whether a changed value would have been detected.
        not_finite: With `finite=True`, how many values of each tensor are NaN or infinite, if any are.
        notes: Anything in the file that was not read.
        steps: For the folder of a `Run`, the report on each checkpoint by its step, the oldest first.
    """

    file: str
    tensors: int
    checksummed: bool
    not_finite: dict[str, int]
    notes: list[str]
    steps: dict[int, Verification] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether no value was found to be NaN or infinite."""
        return not self.not_finite

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.steps:
            return "\n".join(map(repr, self.steps.values()))
        caveat = "" if self.checksummed else "; it has no checksums, so a changed value cannot be detected"
        lines = [
            f"{self.file}: {'ok' if self.ok else 'not finite'}, {counted(self.tensors, 'tensor')}{caveat}",
            *shortened([f"  {name}: {count:,} NaN or infinite" for name, count in self.not_finite.items()]),
            *(f"  note: {note}" for note in self.notes),
        ]
        return "\n".join(printable(line, 2000) for line in lines)


def verify(
    f: Readable,
    finite: bool = False,
    *,
    progress: ProgressOption = None,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
) -> Verification:
    """Read a whole checkpoint, and check its checksums and its structure. It runs no code, and needs little memory.

    Args:
        f: Whatever `load` takes. In the folder of a `Run`, every checkpoint is checked.
        finite: Also count the values that are NaN or infinite. Those make the report false, and raise nothing.
        progress: `True` for a bar, or a function of the bytes `(done, total)`.
        limits: What the file may make this call spend.
        storage_options: For fsspec, if a file is a URL.

    Raises:
        FormatError: A file is damaged, over a limit, or no checkpoint. For a run, the message has every checkpoint.

    Example:
        >>> save({"loss": torch.tensor([1.0, torch.nan])}, "last.pt")
        >>> verify("last.pt", finite=True)
        last.pt: not finite, 1 tensor
          loss: 1 NaN or infinite
    """
    options: dict[str, Any] = {"progress": progress, "limits": limits, "storage_options": storage_options}
    if not (paths := steps_at(f, storage_options)):
        return _verify_file(f, finite, **options)
    outcomes: dict[int, Verification | FormatError] = {}
    for step, path in paths.items():
        try:
            outcomes[step] = _verify_file(path, finite, **options)
        except FormatError as error:
            outcomes[step] = error.with_traceback(None)
        except FileNotFoundError:  # it has just been pruned, unless it is a link that leads nowhere
            if step in steps_at(f, storage_options):
                raise
    steps = {step: each for step, each in outcomes.items() if isinstance(each, Verification)}
    if len(steps) < len(outcomes):
        head = f"{name_of(f)}: {len(steps):,} of {counted(len(outcomes), 'checkpoint')} can be read."
        failure = FormatError("\n".join([head, *map(str, outcomes.values())]))
        failure._fault = Fault.DAMAGED if any(map(is_damage, outcomes.values())) else Fault.FOREIGN
        raise failure
    if not steps:
        return verify(f, finite, **options)
    chosen = next((each for each in steps.values() if not each.ok), steps[max(steps)])
    return replace(chosen, steps=steps)


def steps_at(f: Readable, storage_options: StorageOptions) -> dict[int, str]:
    """If `f` is the folder of a run, the path of each step, the oldest first."""
    run = run_at(f, storage_options)
    return {entry.step: path_in(f, entry.name) for entry in reversed(run.entries())} if run else {}


def _verify_file(
    f: Readable,
    finite: bool,
    progress: ProgressOption,
    limits: Limits | None,
    storage_options: StorageOptions,
) -> Verification:
    with open_checkpoint(
        f, limits, whole=True, embedded=True, rewind=True, every_header=True, storage_options=storage_options
    ) as checkpoint:
        loader, tensors, contents = ValueLoader(checkpoint), named_tensors(checkpoint), checkpoint.contents
        blobs = blobs_in(checkpoint.root) | set(contents.members)
        with reporting(progress, "verifying") as counter, loader.reader.reporting(counter):
            counter.expect(sum(blob.nbytes for blob in loader.reader.unverified(blobs)))
            loader.reader.verify(blobs)
        not_finite: dict[str, int] = {}
        for name, ref in tensors.items():
            inexact = finite and (ref.dtype.is_floating_point or ref.dtype.is_complex)
            if inexact or isinstance(ref, CompositeRef):  # assembling one checks its structure
                count = sum(int((~piece.isfinite()).sum()) for (piece,) in numbers((loader, ref)))
                if inexact and count:
                    not_finite[name] = count
        return Verification(name_of(f), len(tensors), contents.checksummed, not_finite, contents.notes)
