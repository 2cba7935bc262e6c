"""The first pass over the data: every checksum, before anything changes, shared out among the ranks.

Tensors on `meta` are filled in this pass, so that their bytes are read only once. Their memory is new, and the model
gets it only when the load is committed. So a refusal still changes nothing.
"""

from __future__ import annotations

import contextlib
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from .._core import compat
from .._core.errors import CheckpointError
from .._core.tree import Blob, KeyPath, Lazy, TensorRef, TiledRef
from .._formats.checkpoint import Checkpoint
from .._ranks import Ranks, digest
from .._state import moving
from .._state.model_keys import tensors_of
from .._storage import prefetching
from .._storage.progress import Progress
from .._storage.remote_source import RemoteSource
from .._storage.sources import Range, outermost
from .._transfer.lazy import Values
from .._transfer.pieces import collapsed, localised, part_of_blob
from .._transfer.reading import converts
from .._transfer.sharing import fetch_together
from .commit import with_target_state
from .planning.copies import Copy
from .planning.job import Job
from .planning.plan import Plan


def verify(
    plan: Plan, device: torch.device | None, progress: Progress, ranks: Ranks, *, strict: bool
) -> None:
    """Collective. Check the checksums of all that the plan reads, and add to the plan what only the values tell."""
    checkpoint = plan.checkpoint
    with ranks.together(), checkpoint.naming_errors():
        verification = _Verification(plan.present, checkpoint)
        proceeds = plan.allows(strict=strict)  # a load that will be refused reads no more than it must
    verification.agree(ranks, proceeds=proceeds)
    if ranks.size > 1:
        fetch_together(verification.remote_parts() if proceeds else {}, checkpoint.context.files, ranks)
    with ranks.together(), checkpoint.naming_errors():
        if proceeds:
            with verification.running(progress):
                preload(plan, device)
                plan.check_values(device)
        else:
            plan.check_values(device)


class _Verification:
    """The blobs that some jobs will read, and which of them this rank checks.

    A checksum covers a whole tensor. Ranks that each need a part of one take turns to check it, if they read the
    very same file. Make this, call `agree` on every rank, and then enter `running`.
    """

    def __init__(self, jobs: Mapping[KeyPath, Job], checkpoint: Checkpoint) -> None:
        self._reader, self._nbytes = checkpoint.reader, 0
        self._own: set[Blob] = set()
        self._shared: dict[Blob, None] = {}  # those of which this rank needs only a part
        self._parts: list[Blob] = []
        # By the ranks that hold some sharded tensors, where in the file each of those comes from.
        origins: dict[tuple[int, ...], list[str]] = defaultdict(list)
        copies = []
        for name, job in jobs.items():
            for read in job.reads():
                if isinstance(read, Blob):
                    self._own.add(read)
                elif compat.is_dtensor(read.target):
                    copies.append(read)
                    crc = (
                        read.values.blob.crc
                        if isinstance(read.values, TensorRef)
                        else checkpoint.contents.index_crc
                    )
                    origins[compat.mesh_ranks(read.target)].append(
                        repr((name, read.key, job.path, read.origin, crc))
                    )
                elif isinstance(read.values, Lazy):
                    self._nbytes += read.values.nbytes
                    self._own.update(read.values.blobs())
        self._origins = {mesh: digest(sorted(found)) for mesh, found in origins.items()}
        self._reader.read_headers([copy.values.blob for copy in copies if isinstance(copy.values, TensorRef)])
        for copy in copies:
            self._add_sharded(copy)

    def _add_sharded(self, copy: Copy) -> None:
        """Note what this rank reads of a sharded tensor. A placement that cannot be filled is refused here."""
        _, part = localised(copy.target, copy.values)
        if isinstance(copy.values, Lazy):
            self._nbytes += part.nbytes
        if isinstance(copy.values, TensorRef):
            self._shared[copy.values.blob] = None
            if isinstance(part, TensorRef):
                self._parts.append(part_of_blob(part))
        elif isinstance(part, Lazy):
            self._own.update(part.blobs())

    def agree(self, ranks: Ranks, *, proceeds: bool) -> None:
        """Collective. Compare what the ranks are about to read. One that will refuse anyway does not `proceed`."""
        if ranks.size == 1:
            self._own.update(self._shared)
            return
        files = self._files() if proceeds and self._reader.verifies else None
        everyone = ranks.gather((self._origins if proceeds else None, files))
        for mesh in {mesh: None for origins, _ in everyone for mesh in origins or ()}:
            holders = [
                (rank, each)
                for rank, (each, _) in zip(ranks.members, everyone)
                if rank in mesh and each is not None
            ]
            if odd := [rank for rank, origins in holders if origins.get(mesh) != holders[0][1].get(mesh)]:
                raise CheckpointError(
                    f"Rank {odd[0]} would fill its shards from other tensors than rank {holders[0][0]}. Pass every "
                    "rank the same file, key, rename, ignore and adapt. The target was not changed."
                )
        peers = (
            [rank for rank, (_, other) in enumerate(everyone) if other == files] if files else [ranks.rank]
        )
        self._own.update(list(self._shared)[peers.index(ranks.rank) :: len(peers)])

    def _files(self) -> bytes | None:
        """Equal on two ranks only if they share the same blobs of one file, and not of copies of it."""
        places = []
        for blob in self._shared:
            source, offset = outermost(blob.source, blob.offset)
            if not hasattr(source, "stamp") or getattr(source, "is_spool", False):
                return None
            places.append((source.stamp, offset, blob.crc))
        return digest(places)

    def remote_parts(self) -> dict[RemoteSource, list[Range]]:
        """All that this rank will read from URLs."""
        return prefetching.remote_parts(blob.span() for blob in (*self._own, *self._parts))

    @contextlib.contextmanager
    def running(self, progress: Progress) -> Iterator[None]:
        """Whatever the block reads is checked as it is read. The rest is checked after it."""
        reader = self._reader
        progress.expect(self._nbytes + sum(blob.nbytes for blob in reader.unverified(self._own)))
        reader.locate([*self._own, *self._parts])
        reader.leave_to_another_rank(self._shared.keys() - self._own)
        with reader.reporting(progress):
            yield
            reader.verify(self._own)


def preload(plan: Plan, device: torch.device | None) -> None:
    if any(job.given.on_meta for job in plan.modules.values()):
        try:
            plan.loader.reader.fill(list(_pairs(plan, device)), are_new=True)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold a model's worth of memory
            if isinstance(error, RuntimeError) and not isinstance(error, CheckpointError):  # a device is full
                raise with_target_state(error, plan.checkpoint.label, None) from None
            raise


def release(plan: Plan) -> None:
    """An error keeps its plan alive, and whoever handles it may need the memory for another try."""
    for job in plan.modules.values():
        job.new_memory = moving.NewMemory()


def _pairs(plan: Plan, device: torch.device | None) -> Iterator[tuple[Tensor, Values]]:
    # Memory that another object has too, or that loading code can see, is filled in torch's order.
    hooked_modules = [hooked.module for job in plan.modules.values() for hooked in job.hooked_modules]
    owners = Counter(
        key for obj in (*plan.objects.values(), *hooked_modules) for key in set(map(_memory, tensors_of(obj)))
    )
    for job in plan.modules.values():
        homes = moving.fixed_homes(job.model_keys.model)
        for copy in job.copies.plain:
            target, values = copy.target, copy.values
            if (key := _memory(target)) and owners[key] == 1 and isinstance(values, (TensorRef, TiledRef)):
                home = moving.destination(target, homes.get(id(target), device))
                if values.dtype == target.dtype or converts(home, values, target.dtype):
                    job.preloaded.add(copy.key)
                    yield collapsed(job.new_memory.for_tensor(target, home, filled=True), values)


def _memory(tensor: Tensor) -> int | None:
    """The id of its storage, if it is a plain tensor on `meta`, or its shard is."""
    part = compat.own_part(tensor)
    is_plain = part.is_meta and not nn.parameter.is_lazy(part) and compat.has_memory(part)
    return compat.storage_id(part.untyped_storage()) if is_plain else None
