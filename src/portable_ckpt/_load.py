"""`load`."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from typing import Any

import torch

from ._building.builder import Builder
from ._building.devices import MapLocation, Placement
from ._building.naming import find_entry
from ._building.trust import Classes, Trust
from ._core import torch_settings
from ._core.errors import CheckpointError, dotted, listing, needs_trust, printable, summarised, warn
from ._core.limits import Limits
from ._core.opaque import runs_anything, ways_to_trust
from ._core.tree import KeyPath, Source, blobs_in
from ._formats.checkpoint import Checkpoint, as_path, open_checkpoint
from ._formats.opened import Kind
from ._state import randomness
from ._state.moving import retarget
from ._steps.latest import latest_if_run
from ._storage.opening import Readable
from ._storage.progress import ProgressOption, reporting
from ._storage.remote import StorageOptions
from ._storage.sources import as_stream

_IF_TRUSTED = "If you trust the file, load it with weights_only=False"


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of one call of `load`.

    Attributes:
        trusted: Whether the file may run code.
        allows_stand_ins: Whether an `Opaque`, a state dict or a plain dict may come back in place of an object.
    """

    map_location: MapLocation
    pickle_module: Any
    trusted: bool
    mmap: bool | None
    key: Any = None
    classes: Classes = ()
    verify: bool = True
    progress: ProgressOption = None
    limits: Limits | None
    storage_options: StorageOptions = None
    pickle_options: dict[str, Any]
    allows_stand_ins: bool = True

    @property
    def is_mapped(self) -> bool:
        return torch_settings.maps_by_default() if self.mmap is None else bool(self.mmap)

    @property
    def has_foreign_pickle(self) -> bool:
        return self.pickle_module not in (pickle, None)

    @property
    def text(self) -> tuple[str, str] | None:
        """The encoding and the error handler for Python 2's text, if the caller has chosen them."""
        options = self.pickle_options
        if self.has_foreign_pickle or options.keys().isdisjoint({"encoding", "errors"}):
            return None
        return options.get("encoding", "utf-8"), options.get("errors", "strict")

    def problem(self) -> Exception | None:
        """The error for an option, or a setting of torch's, that `load` does not honour."""
        if torch_settings.skips_data():
            return ValueError(
                'load does not honour skip_data. For tensors without values, pass map_location="meta".'
            )
        if self.is_mapped and torch_settings.maps_shared():
            return ValueError(
                "load does not honour MAP_SHARED, from set_default_mmap_options: a change to a tensor would fail the "
                "file's checksums. Use MAP_PRIVATE, and save again."
            )
        if self.has_foreign_pickle:
            if self.trusted and self.key is None and not self.classes:
                return None
            return ValueError(
                "pickle_module runs the file's code, so it needs weights_only=False, and no key or classes."
            )
        if not self.pickle_options.get("fix_imports", True):
            return ValueError("fix_imports=False is not supported: Python 2's names are always translated.")
        if unknown := self.pickle_options.keys() - {"encoding", "errors", "fix_imports"}:
            return TypeError(f"load() got an unexpected keyword argument {min(unknown)!r}")
        return None


def load(
    f: Readable,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = True,
    mmap: bool | None = None,
    key: Any = None,
    classes: Classes = (),
    verify: bool = True,
    progress: ProgressOption = None,
    limits: Limits | None = None,
    storage_options: StorageOptions = None,
    **pickle_load_args: Any,
) -> Any:
    """Read a checkpoint, whatever wrote it, without running its code.

    Tensors and plain data come back real. A pickled module comes back as its state dict, and any
    other object as an `Opaque`, each with a warning.

    Args:
        f: A path, a URL, `bytes` or a binary file. The format is told from the content. The folder of a `Run`
            stands for its latest sound checkpoint.
        map_location: As in `torch.load`, or `"auto"`. By default a tensor goes to the device that it
            was saved from, or if that is absent here, to the nearest one that is present.
        pickle_module: As in `torch.load`, which then reads the verified file. It needs `weights_only=False`.
        weights_only: `False` trusts the file: it may import and run anything.
        mmap: Map tensors from the file instead of reading them, where the format allows.
        key: Return only this entry, and read only its tensors. It may be any name that `inspect` prints, such as
            `"model.fc.weight"`, or a part of a state dict, such as `"model.encoder"`. A tuple is a path.
        classes: Classes to trust, found by name wherever they lived when saved, or
            `{"old.module.Name": cls}`.
        verify: Check the checksums of tensor data, where the format has them.
        progress: `True` for a bar, or a function of the bytes `(done, total)`.
        limits: What the file may make this call spend.
        storage_options: For fsspec, if a file is a URL.
        **pickle_load_args: `encoding` and `errors`, for text written by Python 2. Rarely needed.

    Raises:
        FormatError: The file is damaged, over a limit, or no checkpoint.
        DeviceError: `map_location` names a device that is absent, or that cannot hold one of the tensors.

    Example:
        >>> save({"weights": torch.ones(2), "epoch": 3}, "last.pt")
        >>> load("last.pt", "cpu")
        {'weights': tensor([1., 1.]), 'epoch': 3}
        >>> load("last.pt", key="epoch")
        3
    """
    request = Request(
        map_location=map_location,
        pickle_module=pickle_module,
        trusted=weights_only is not None and not weights_only,
        mmap=mmap,
        key=key,
        classes=classes,
        verify=verify,
        progress=progress,
        limits=limits,
        storage_options=storage_options,
        pickle_options=pickle_load_args,
    )
    if (problem := request.problem()) is not None:
        raise problem
    return load_for(latest_if_run(f, storage_options, limits, verify=verify), request)


def load_for(f: Readable, request: Request) -> Any:
    with (
        reporting(request.progress, "loading") as counter,
        open_checkpoint(
            f,
            request.limits,
            entries=[as_path(request.key)],
            storage_options=request.storage_options,
            text=request.text,
            partial=request.trusted,
            verify=request.verify,
        ) as checkpoint,
    ):
        checkpoint.reader.progress = counter
        contents, map_location = checkpoint.contents, request.map_location
        if map_location is None:
            map_location = torch_settings.restorer(
                lambda: {blob.device for blob in blobs_in(checkpoint.root)}
            )
        placement = Placement(checkpoint, map_location, mapped=request.is_mapped)
        if request.has_foreign_pickle:
            result = _by_torch(
                checkpoint, map_location, placement, request.pickle_module, request.pickle_options
            )
            _warn_of_states(checkpoint, ())
            return result
        if contents.kind is Kind.TORCHSCRIPT and request.key is None and contents.source:
            if request.trusted:
                return _script_module(checkpoint, contents.source, placement)
            if not request.allows_stand_ins:
                raise needs_trust(f"{checkpoint.label} is TorchScript, which holds code. {_IF_TRUSTED}.")
        if contents.refusal is not None:
            raise contents.refusal
        path = find_entry(checkpoint, as_path(request.key))
        trust = Trust(request.classes, checkpoint.context.names, everything=request.trusted)
        builder = Builder(checkpoint, placement, trust)
        result = builder.build(checkpoint.select(path))
    if randomness.Generator.__name__ in contents.manifest.objects.values():
        result = randomness.with_generators(result)
    for wrapper in builder.data_parallel:
        retarget(wrapper, placement.device_for)
    if not request.allows_stand_ins:
        _refuse_stand_ins(checkpoint.label, builder)
    _warn_of_stand_ins(checkpoint.label, builder)
    for warning in placement.warnings.values():
        warn(warning)
    if about_ranks := contents.manifest.warning_about_ranks([path]):
        warn(about_ranks)
    if contents.caveats:
        warn(f"Not all of {checkpoint.label} was read: {'; '.join(contents.caveats[:3])}.")
    if request.trusted and request.allows_stand_ins:
        _warn_of_states(checkpoint, path)
    return result


def _by_torch(
    checkpoint: Checkpoint,
    map_location: MapLocation,
    placement: Placement,
    module: Any,
    options: dict[str, Any],
) -> Any:
    def restore(storage: Any, saved: str) -> Any:
        if callable(map_location) and (moved := map_location(storage, saved)) is not None:
            return moved
        device = placement.device_for(saved)
        return (
            storage
            if device.type == "cpu"
            else torch.UntypedStorage(storage.nbytes(), device=device).copy_(storage)
        )

    if (source := checkpoint.contents.source) is None or checkpoint.contents.kind not in (
        Kind.TORCH_ZIP,
        Kind.TORCH_STREAM,
    ):
        raise ValueError(
            f"pickle_module is for torch's own formats, and {checkpoint.label} is none. Leave it out."
        )
    checkpoint.reader.verify(blobs_in(checkpoint.root))
    stream, module = (
        as_stream(source),
        module if hasattr(module, "Unpickler") else pickle,
    )  # as for cloudpickle
    return torch_settings.LOAD(stream, restore, module, weights_only=False, mmap=False, **options)


def _script_module(checkpoint: Checkpoint, source: Source, placement: Placement) -> Any:
    """What `torch.load` gives for TorchScript, if the file may run code."""
    placement.reader.verify(checkpoint.contents.members)  # torch checks no checksum
    saved = min((blob.device for blob in blobs_in(checkpoint.root)), default="cpu")
    try:
        return torch.jit.load(as_stream(source), placement.device_for(saved))
    except RuntimeError as error:
        raise CheckpointError(
            f"torch cannot build the TorchScript module in {checkpoint.label} ({summarised(error)}). For its "
            "weights, leave out weights_only=False."
        ) from error


def _refuse_stand_ins(label: str, builder: Builder) -> None:
    """The message begins in torch's own words, from which some callers take the name of the class."""
    if not (names := [*builder.flattened, *builder.simplified, *builder.opaque]):
        return
    ways = _IF_TRUSTED
    if not any(map(runs_anything, names)):
        classes = listing([name.rpartition(".")[2] for name in names], 12)
        ways += f", or use `torch.serialization.add_safe_globals([{classes}])` or `safe_globals` to allowlist them"
    raise needs_trust(
        f"Unsupported global: GLOBAL {printable(names[0])} was not an allowed global by default. The code of "
        f"{listing(names)} would have to run to load {label}. {ways}. For the weights alone, rewrite the file with "
        "portable_ckpt.convert."
    )


def _warn_of_stand_ins(label: str, builder: Builder) -> None:
    parts = [
        f"{what}: {listing(names)}"
        for what, names in (
            ("pickled modules, returned as state dicts of their parameters and buffers", builder.flattened),
            ("subclasses of dict, returned as plain ones", builder.simplified),
            ("objects that were left Opaque", builder.opaque),
        )
        if names
    ]
    if parts:
        warn(f"{label} holds {'; and '.join(parts)}. To get a real object, {ways_to_trust(builder.opaque)}.")


def _warn_of_states(checkpoint: Checkpoint, path: KeyPath) -> None:
    """A caller who passes weights_only=False may expect the objects that were given to `save`."""
    manifest = checkpoint.contents.manifest
    if saved := [at for at in manifest.modules if at[: len(path)] == path]:
        names = listing([dotted(at) or "the model" for at in saved])
        warn(
            f"{checkpoint.label} holds only the state dict of {names}, not the module. Build the module and "
            "use load_into, or save it with pickle_modules=True."
        )
    objects = {at: name for at, name in manifest.objects.items() if at[: len(path)] == path}
    # Beside a module, the warning above covers its optimizer and scheduler.
    usual = {name.rpartition(".")[2] for name in objects.values() if name.startswith("torch.")}
    kinds = [name.rpartition(".")[2] for name in objects.values() if name not in ("Generator", "RandomState")]
    if kinds := [name for name in kinds if not saved or name not in usual]:
        warn(
            f"{checkpoint.label} holds only the state of a {listing(dict.fromkeys(kinds), 3)}, not the object. Use "
            f"load_into, or save it with classes=[{printable(kinds[0])}]."
        )
