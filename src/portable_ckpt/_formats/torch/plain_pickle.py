"""A `pickle.dump` or `joblib.dump` of tensors or numpy arrays. Each storage is a small torch stream."""

from __future__ import annotations

import math
from typing import Any

from ..._core.errors import FormatError, damaged
from ..._core.tree import Global, Instance, Source, StorageRef
from ..._storage.sources import BytesSource, as_stream
from ..opened import Contents, Kind, ReadState
from ..pickling import torch_values
from ..pickling.allowed import CONSTRUCTORS, EMBEDDED_STORAGE, Eager
from ..pickling.plain_data import raw_bytes
from ..pickling.unpickler import Unpickler
from . import legacy

_KERAS = {"keras", "tf_keras", "tensorflow"}


class _WithJoblib(Unpickler):
    """joblib pickles a description of each numpy array, and writes its values right after that."""

    def build(self) -> None:
        super().build()
        node = self.stack[-1]
        if type(node) is Instance and node.class_name.endswith("joblib.numpy_pickle.NumpyArrayWrapper"):
            self.context.names.pop(node.maker, None)
            self.stack[-1] = self._array(**node.state)

    def _array(self, shape: Any, order: Any, dtype: Any, subclass: Any, **rest: Any) -> Any:
        code = dtype.args[0]
        if "O" in code:
            inner = Unpickler(self.stream, self.size, self.context)
            inner.constructors = self.constructors
            return inner.load()
        if rest.get("numpy_array_alignment_bytes") is not None:
            self.sized(1)
        itemsize = torch_values.index(dtype.state[5] if code[0] in "SUV" else int(code[1:]))
        data = self.exactly(math.prod(torch_values.sizes(shape)) * itemsize)
        state = 1, shape, dtype, order == "F", data
        return Instance(Global("numpy._core.multiarray", "_reconstruct"), (subclass,), state=state)


def open_pickle(source: Source, context: ReadState) -> Contents:
    def storage(data: Any) -> Any:
        found = legacy.open_stream(BytesSource(raw_bytes(data)), context).root
        torch_values.require(type(found) is StorageRef, "an embedded storage is something else")
        return found

    stream = as_stream(source)
    unpickler = _WithJoblib(stream, source.size, context)
    unpickler.constructors = {**CONSTRUCTORS, EMBEDDED_STORAGE: Eager(storage, raw=True)}
    root = unpickler.load()
    if type(root) is int and stream.tell() < source.size:  # torch's stream format starts with a number
        raise damaged("its header is wrong")
    packages = {name.module.partition(".")[0] for name in context.names}
    if packages & _KERAS and "torch" not in packages:
        raise FormatError(
            "it is a pickled Keras model, and no PyTorch checkpoint. If you trust it, read it with joblib.load or "
            "pickle.load, where Keras is installed."
        )
    return Contents(Kind.PICKLE, root, stream.tell())
