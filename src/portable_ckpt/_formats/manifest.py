"""The JSON record that our own files carry beside torch's data.

To change the format: raise `VERSION`, keep `Manifest.parse` reading every earlier version, and add a
golden file for the new one to the tests. A new field that older readers may skip needs no new version.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import torch

from .._core import compat
from .._core.errors import USE_A_GROUP, FormatError, counted, damaged, dotted, listing, unreadable_here
from .._core.tree import Block, Frozen, KeyPath
from .._devices import rank_and_size
from .._version import __version__

VERSION = 1
NAME = "portable_ckpt.json"

Settings = dict[str, dict[str, Any]]  # by the path of each layer of a module, its settings by name


class StepRecord(NamedTuple):
    """Where a `Run` stood when it saved a checkpoint, and what it found in the values."""

    step: int
    metrics: dict[str, float]
    diverged: str | None = None  # the first key whose values show that training has diverged
    by_design: Sequence[str] | None = None  # keys that hold NaN or a mask on purpose. None: not examined.


class Savers(NamedTuple):
    """The global ranks whose own values a checkpoint holds. Its tree has those of the first."""

    ranks: tuple[int, ...]
    world_size: int

    @property
    def includes_this_rank(self) -> bool:
        rank, size = rank_and_size()
        return size == self.world_size and rank in self.ranks


@dataclass
class Manifest:
    """What `save` knew about the objects that it was given, and that their state does not show."""

    version: int | None = None  # None: the file is not ours
    written_by: str = ""
    devices: dict[str, str] = field(default_factory=dict)  # by storage key; the CPU is left out
    modules: dict[KeyPath, str] = field(default_factory=dict)  # the class of each entry that was a module
    # The place and the class of each wrapper.
    wrappers: dict[KeyPath, list[tuple[str, str]]] = field(default_factory=dict)
    objects: dict[KeyPath, str] = field(default_factory=dict)  # the class of each other entry that had state
    # The paths of each optimizer's parameters, by group.
    optimizers: dict[KeyPath, list[list[KeyPath | None]]] = field(default_factory=dict)
    # For safetensors, which cannot express these itself:
    ties: list[tuple[int, str, str]] = field(default_factory=list)  # position, alias, stored name
    versions: Any = None  # the state dict's `_metadata`
    savers: Savers | None = None  # if ranks had values of their own
    by_rank: dict[KeyPath, Savers] = field(default_factory=dict)  # the entries that differed between ranks
    # The parameters that `trainable_only` left out.
    frozen: dict[KeyPath, Frozen] = field(default_factory=dict)
    settings: dict[KeyPath, Settings] = field(default_factory=dict)  # of each module
    # For modules, as `_behaviour` records them.
    examples: dict[KeyPath, dict[str, Any]] = field(default_factory=dict)
    # A `config.json` beside weights; never saved.
    configs: dict[KeyPath, dict[str, Any]] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)  # the caller's own
    milestone: StepRecord | None = None

    def warning_about_ranks(self, loaded: Collection[KeyPath]) -> str | None:
        """What to say if this rank gets another rank's values in some of the `loaded` entries."""
        rank, size = rank_and_size()
        borrowed = {
            path: savers
            for path, savers in self.by_rank.items()
            if not savers.includes_this_rank
            and (len(savers.ranks) > 1 or (size > 1 and rank not in savers.ranks))
            and any(path[: len(entry)] == entry[: len(path)] for entry in loaded)
        }
        if not borrowed:
            return None
        names, (first, *others) = (
            listing([dotted(path) or "The state" for path in borrowed], 3),
            max(borrowed.values())[0],
        )
        if not others:
            return f"{names}: rank {first} saved this alone, so rank {rank} will repeat its stream. {USE_A_GROUP}"
        return (
            f"{names}: this was saved on {len(others) + 1} ranks, each with its own values, and is loaded on "
            f"{counted(size, 'rank')}. Rank {rank} gets the values of rank {first}."
        )

    def adopt(self, inner: Manifest, at: KeyPath) -> None:
        """Take in the manifest of a checkpoint that has become the entry `at`."""
        moved = inner.with_paths(lambda path: (*at, *path))
        for name in _TABLES:
            getattr(self, name).update(getattr(moved, name))
        if not at:
            self.metadata |= inner.metadata

    def within(self, start: KeyPath) -> Manifest:
        """The manifest of one entry, taken out as a checkpoint of its own."""
        return self.with_paths(lambda path: path[len(start) :] if path[: len(start)] == start else None)

    def with_paths(self, move: Callable[[KeyPath], KeyPath | None]) -> Manifest:
        """A manifest of the same entries and parameters, each where `move` puts it, or left out for None."""
        moved = Manifest(metadata=self.metadata)
        for name in _TABLES:
            table = getattr(self, name)
            setattr(moved, name, {new: table[path] for path in table if (new := move(path)) is not None})
        for path, groups in moved.optimizers.items():
            moved.optimizers[path] = [[key and move(key) for key in group] for group in groups]
        return moved

    def encode(self) -> bytes:
        record: dict[str, Any] = {
            "format_version": VERSION,
            "library_version": __version__,
            "torch_version": str(torch.__version__),
            "devices": self.devices,
            "modules": [
                {"path": path, "class": name, "wrappers": self.wrappers.get(path, [])}
                for path, name in self.modules.items()
            ],
            "objects": [{"path": path, "class": name} for path, name in self.objects.items()],
            "optimizers": [{"path": path, "parameters": names} for path, names in self.optimizers.items()],
        }
        if self.ties or self.versions is not None:
            record |= {"ties": self.ties, "versions": self.versions}
        if self.savers:
            record |= self.savers._asdict() | {"by_rank": list(self.by_rank)}
        if self.frozen:
            record["frozen"] = [
                [path, x.position, compat.dtype_name(x.dtype), x.shape, x.samples, x.checksum]
                for path, x in self.frozen.items()
            ]
            record["frozen_blocks"] = [
                [
                    [offsets, sizes, {compat.dtype_name(dtype): crc for dtype, crc in crcs.items()}]
                    for offsets, sizes, crcs in x.blocks
                ]
                for x in self.frozen.values()
            ]
        if self.settings:
            record |= _encode_settings(self.settings)
        if self.examples:
            record["examples"] = [{"path": path, **example} for path, example in self.examples.items()]
        if self.metadata:
            record["metadata"] = self.metadata
        if self.milestone:
            record["run"] = self.milestone._asdict() | {"metrics": json_metrics(self.milestone.metrics)}
        # A key that JSON cannot hold is written as its type's name: a repr may contain an address.
        return json.dumps(record, separators=(",", ":"), default=lambda key: type(key).__name__).encode()

    @classmethod
    def parse(cls, data: bytes | str) -> Manifest:
        try:
            record = json.loads(data)
            version = int(record["format_version"])
            if version > VERSION:
                raise unreadable_here(
                    f"it is in format version {version}, and this release reads versions up to {VERSION}. "
                    "Upgrade portable_ckpt."
                )
            modules = [(_path(module["path"]), module) for module in record["modules"]]
            ranks = tuple(map(int, record.get("ranks", ())))
            savers = Savers(ranks, int(record.get("world_size", max(ranks, default=0) + 1)))
            blocks = itertools.chain(record.get("frozen_blocks", ()), itertools.repeat(()))
            return cls(
                version,
                f"portable_ckpt {record['library_version']}, torch {record['torch_version']}",
                {key: str(device) for key, device in record["devices"].items()},
                {path: str(module["class"]) for path, module in modules},
                {path: [(str(at), str(name)) for at, name in module["wrappers"]] for path, module in modules},
                {_path(each["path"]): str(each["class"]) for each in record["objects"]},
                {
                    _path(optimizer["path"]): [
                        [None if name is None else _path(name) for name in group]
                        for group in optimizer["parameters"]
                    ]
                    for optimizer in record["optimizers"]
                },
                [(int(position), str(alias), str(name)) for position, alias, name in record.get("ties", ())],
                record.get("versions"),
                savers if ranks else None,
                {_path(path): savers for path in record.get("by_rank", ()) if ranks},
                {
                    _path(path): _frozen(own, *rest)
                    for (path, *rest), own in zip(record.get("frozen", ()), blocks)
                },
                settings=_parse_settings(record) if "settings" in record else {},
                examples={_path(each.pop("path")): each for each in record.get("examples", ())},
                metadata={name: str(text) for name, text in record.get("metadata", {}).items()},
                milestone=_milestone(**record["run"]) if "run" in record else None,
            )
        except FormatError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
            raise damaged(f"its record {NAME} cannot be read") from error


# The tables by key path, which follow their entries when those move.
_TABLES = [each.name for each in fields(Manifest) if str(each.type).startswith("dict[KeyPath")]


def json_metrics(metrics: dict[str, float]) -> dict[str, float | str]:
    """JSON has no NaN or infinity, so those become text."""
    return {name: x if math.isfinite(x) else str(x) for name, x in metrics.items()}


def _encode_settings(settings: dict[KeyPath, Settings]) -> dict[str, Any]:
    """A model has few distinct sets of settings. Each is stored once, and a layer has the number of its set."""
    numbers: dict[str, int] = {}
    distinct: list[dict[str, Any]] = []

    def number_of(values: dict[str, Any]) -> int:
        if (number := numbers.setdefault(repr(values), len(distinct))) == len(distinct):
            distinct.append(values)
        return number

    modules = [
        {"path": path, "layers": {layer: number_of(values) for layer, values in layers.items()}}
        for path, layers in settings.items()
    ]
    return {"settings": modules, "setting_sets": distinct}


def _parse_settings(record: dict[str, Any]) -> dict[KeyPath, Settings]:
    distinct = record["setting_sets"]
    for value in (value for values in distinct for value in values.values() if isinstance(value, dict)):
        value.update(shapes=list(value["shapes"]), samples=list(map(float, value["samples"])))
    return {
        _path(each["path"]): {layer: distinct[number] for layer, number in each["layers"].items()}
        for each in record["settings"]
    }


def _frozen(blocks: Any, position: Any, dtype: Any, shape: Any, samples: Any, checksum: Any) -> Frozen:
    if dtype not in compat.DTYPES:  # of a newer torch, so that no model here has it
        dtype, samples = "uint8", ()
    frozen = Frozen(
        compat.DTYPES[dtype],
        tuple(map(int, shape)),
        position=int(position),
        samples=list(map(int, samples)),
        checksum=int(checksum),
        blocks=[_block(*each) for each in blocks],
    )
    is_sound = all(
        len(x.offsets) == len(x.sizes) == len(shape) and min((1, *x.sizes)) > 0 for x in frozen.blocks
    )
    covered = sum(math.prod(block.sizes) for block in frozen.blocks)
    if (
        not is_sound
        or covered > math.prod(frozen.shape)
        or any(not -(1 << 63) <= bits < 1 << 63 for bits in frozen.samples)
    ):
        raise ValueError("a fingerprint does not suit its parameter")
    return frozen


def _block(offsets: Any, sizes: Any, crcs: Any) -> Block:
    known = {compat.DTYPES[name]: int(crc) for name, crc in crcs.items() if name in compat.DTYPES}
    return Block(tuple(map(int, offsets)), tuple(map(int, sizes)), known)


def _milestone(step: Any, metrics: Any, diverged: Any = None, by_design: Any = None, **_: Any) -> StepRecord:
    return StepRecord(
        int(step),
        {name: float(value) for name, value in metrics.items()},
        None if diverged is None else str(diverged),
        None if by_design is None else list(map(str, by_design)),
    )


def _path(keys: Any) -> KeyPath:
    path = tuple(_path(key) if isinstance(key, list) else key for key in keys)
    hash(path)
    return path
