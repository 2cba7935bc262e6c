"""The stand-in for an object whose class was not trusted."""

from collections.abc import Iterable
from typing import Any, NoReturn

from .errors import CheckpointError, listing, printable, public

WAYS_TO_TRUST = "pass its class in classes=[...], or weights_only=False if you trust the file"
SYSTEM_MODULES = ("sys", "os", "posix", "nt")  # torch refuses their members even among its safe globals


def runs_anything(name: str) -> bool:
    """Trusting `getattr` and its kin would trust everything, so no advice suggests it."""
    return name.partition(".")[0] in ("builtins", "operator", "_operator", "functools", *SYSTEM_MODULES)


def ways_to_trust(names: Iterable[str]) -> str:
    if wide := list(filter(runs_anything, names)):
        return (
            f"pass weights_only=False if you trust the file: trusting {listing(wide, 2)} would allow no less"
        )
    return WAYS_TO_TRUST


class _NoSuchAttribute(CheckpointError, AttributeError):
    """Also an AttributeError, so that `hasattr`, debuggers and `copy` can probe an `Opaque`."""


@public
class Opaque:
    """An object from a file, left inert because building it would run its class's code.

    Anything but reading the attributes below raises `CheckpointError`.

    Attributes:
        class_name: The dotted name that the file gives for its class, or for the class or
            function that it is.
        args: The arguments that the class would have been called with.
        state: Its raw state, usually a dict of attributes. For a subclass of `dict` or `list`
            with no attributes, its items.
        contents: The items of a subclass of `dict` or `list`, else `None`.
    """

    __slots__ = ("args", "class_name", "contents", "state")

    def __init__(self, class_name: str, state: Any = None) -> None:
        self.class_name = class_name
        self.args: tuple[Any, ...] = ()
        self.state = state
        self.contents: Any = None

    def __repr__(self) -> str:
        return f"<Opaque {printable(self.class_name)}>"

    def _explain(self) -> str:
        return (
            f"This {printable(self.class_name)} was not built, because that would run its code. Its raw "
            f"data is in .state. To get the real object, {ways_to_trust([self.class_name])}."
        )

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise CheckpointError(self._explain())

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoSuchAttribute(name if name in self.__slots__ else self._explain())

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __call__ = _refuse
    __len__ = __iter__ = __contains__ = __getitem__ = __setitem__ = __delitem__ = _refuse
    __int__ = __float__ = __index__ = __neg__ = __abs__ = __fspath__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _refuse
    __hash__ = object.__hash__  # the file may use it as a dict key
