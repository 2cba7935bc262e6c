"""Bounds on what a file may make a reader spend."""

from dataclasses import dataclass, fields

from .errors import Fault, FormatError, public

_FREE_EXPANSION = 256 << 20  # a small file of zeros compresses a thousandfold, and is no threat


@public
@dataclass(frozen=True, kw_only=True)
class Limits:
    """What one call may spend on a file. The defaults are well above real checkpoints.

    Attributes:
        pickle_bytes: The size of one pickle or index. Tensor data stored apart does not count.
        depth: How deep containers and objects may nest.
        objects: How many containers, objects and entries the file may describe.
        expansion: How many times its size a file may grow, beyond a first 256 MiB, through
            compression or by referring to the same data repeatedly.

    Example:
        >>> load(save([[1]]), limits=Limits(depth=5_000))
        [[1]]
    """

    pickle_bytes: int = 4 << 30
    depth: int = 1_000
    objects: int = 5_000_000
    expansion: int = 100

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"Limits.{field.name} must be a positive integer, not {value!r}.")


class OverLimit(FormatError):
    """A file would cost more than `Limits` allows. It may be sound."""

    _fault = Fault.MAY_BE_SOUND


def exceeded(limits: Limits, name: str, what: str) -> FormatError:
    value = getattr(limits, name)
    return OverLimit(
        f"{what}, which is over the limit {name}={value:_}. If you trust the file, "
        f"raise it for this call: limits=Limits({name}={value * 10:_})."
    )


class Budget:
    """The bytes that one file may expand to, over everything that a call does with it."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.left = _FREE_EXPANSION

    def grow(self, file_size: int) -> None:
        self.left += self.limits.expansion * file_size

    def spend(self, nbytes: int, what: str) -> None:
        self.check(nbytes, what)
        self.left -= nbytes

    def check(self, nbytes: int, what: str) -> None:
        if nbytes > self.left:
            raise exceeded(self.limits, "expansion", f"{what} expands to far more than the file's size")
