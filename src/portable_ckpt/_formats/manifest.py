"""The JSON record that our own files carry beside torch's data.

To change the format: raise `VERSION`, keep `Manifest.parse` reading every earlier version, and add a
golden file for the new one to the tests. A new field that older readers may skip needs no new version.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

import torch

from .._errors import FormatError, damaged
from .._tree import Path
from .._version import __version__

VERSION = 1
NAME = "portable_ckpt.json"


@dataclass
class Manifest:
    version: int | None = None  # None: the file is not ours
    written_by: str = ""
    devices: dict[str, str] = field(default_factory=dict)  # by storage key; the CPU is left out
    modules: dict[Path, str] = field(default_factory=dict)  # the class of each entry that was a module
    wrappers: dict[Path, list[tuple[str, str]]] = field(default_factory=dict)  # (where, class) of each
    objects: dict[Path, str] = field(default_factory=dict)  # the class of each other entry that had state
    optimizers: dict[Path, list[list[Path | None]]] = field(default_factory=dict)  # names, by group
    # For safetensors, which cannot express these itself:
    ties: list[tuple[int, str, str]] = field(default_factory=list)  # position, alias, stored name
    versions: Any = None  # the state dict's `_metadata`

    def adopt(self, inner: Manifest, key: str) -> None:
        """Take in the manifest of a checkpoint that has become the entry `key`."""
        self.modules |= {(key, *path): name for path, name in inner.modules.items()}
        self.wrappers |= {(key, *path): names for path, names in inner.wrappers.items()}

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
        # A key that JSON cannot hold is written as its type's name: a repr may contain an address.
        return json.dumps(record, separators=(",", ":"), default=lambda key: type(key).__name__).encode()

    @classmethod
    def parse(cls, data: bytes | str) -> Manifest:
        try:
            record = json.loads(data)
            version = int(record["format_version"])
            if version > VERSION:
                raise FormatError(
                    f"it is in format version {version}, and this release reads versions up to {VERSION}. "
                    "Upgrade portable_ckpt."
                )
            modules = [(_path(module["path"]), module) for module in record["modules"]]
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
            )
        except FormatError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
            raise damaged(f"its record {NAME} cannot be read") from error


def _path(keys: Any) -> Path:
    path = tuple(_path(key) if isinstance(key, list) else key for key in keys)
    hash(path)
    return path
