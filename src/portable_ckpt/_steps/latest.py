"""The folder of a `Run` as a source: the checkpoints that it stands for."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from .._core.errors import FormatError, counted, log, may_be_sound, quoted, warn
from .._core.limits import Limits
from .._ranks import Ranks
from .._storage.opening import is_url, path_of
from .._storage.remote import StorageOptions
from .._transfer import background

if TYPE_CHECKING:
    from .run_folder import RunFolder

# A URL that ends so is taken for a file, which saves the request that would list it.
_FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".json", ".pkl", ".tar", ".gz", ".zip")


def run_at(f: Any, storage_options: StorageOptions, limits: Limits | None = None) -> RunFolder | None:
    """The run whose folder `f` is. A folder that also has a model's weights under their usual name is that model's."""
    if (path := path_of(f)) is None:
        return None
    background.wait_for(path)
    if is_url(path):
        if path.startswith(("http:", "https:")) or path.endswith(_FILE_SUFFIXES):
            return None
    elif not os.path.isdir(path):
        return None
    from .._formats.trainers.huggingface import weights_file
    from .run_folder import RunFolder

    run = RunFolder(path, storage_options)
    run.limits = limits
    try:
        return run if run.entries() and weights_file(run.folder.names()) is None else None
    except (OSError, ValueError):  # opening it as a checkpoint will say what is wrong
        return None


def latest_if_run(
    f: Any,
    storage_options: StorageOptions,
    limits: Limits | None,
    *,
    verify: bool = True,
    ranks: Ranks | None = None,
) -> Any:
    """`f`, or for a run's folder, the path of its latest sound checkpoint. With `ranks`, the first rank chooses."""
    ranks = ranks or Ranks(None)
    with ranks.together():
        run = run_at(f, storage_options, limits)
    if not ranks.from_first(run is not None):
        return f
    with ranks.together(slow=True):
        name = _latest(run, verify=verify) if run is not None and ranks.is_first else None
    name = ranks.from_first(name)
    return f if run is None or name is None else path_in(f, name)


def path_in(folder: Any, name: str) -> str:
    path = path_of(folder) or ""
    return f"{path.rstrip('/')}/{name}" if is_url(path) else os.path.join(path, name)


def _latest(run: RunFolder, *, verify: bool) -> str | None:
    """The name of the checkpoint that `resume` would take. None if no `Run` wrote any. Nothing is renamed."""
    passed_over: list[str] = []
    for entry in run.entries():
        try:
            if (found := run.examine(entry)) is None:
                continue
            if isinstance(found, FormatError):
                raise found
            if verify and found.diverged is None:
                run.verify(found.name)
            diverged = run.judged(found).diverged
        except FileNotFoundError:
            if entry.name in run.folder.names():
                raise
            return _latest(run, verify=verify)  # it has just been pruned, so there is a newer one
        except FormatError as error:
            if may_be_sound(error):
                raise
            passed_over.append(f"{entry.name} is damaged. {error}")
            continue
        if diverged is not None:
            passed_over.append(f"{entry.name} has diverged: {quoted(diverged)} is not finite.")
            continue
        if passed_over:
            later = counted(len(passed_over), "later checkpoint")
            warn(f"{run.label} stands for {entry.name}, passing over {later}. {passed_over[-1]}")
        log.info("%s stands for %s", run.label, entry.name)
        return entry.name
    if passed_over:
        raise FormatError(
            f"{run.label} holds {counted(len(passed_over), 'checkpoint')}, and none is sound and finite. To open one "
            f"all the same, pass its own path. {passed_over[-1]}"
        )
    return None
