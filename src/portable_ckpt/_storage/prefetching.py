"""Asking far storage for many things at once, so that its latency is paid once and not for each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from .._core.tree import Source
from . import remote_source
from .remote_source import RemoteSource
from .sources import FileSource, Range, outermost

Span = tuple[Source, int, int]  # with a start and an end

FEW = 8  # so few small reads are made sooner than the storage's latency is measured and threads are started


def by_source(spans: Iterable[Span]) -> dict[Source, list[Range]]:
    """The same spans, outside all windows."""
    ranges = defaultdict(list)
    for inner, start, end in spans:
        source, offset = outermost(inner, start)
        ranges[source].append((offset, offset + end - start))
    return ranges


def remote_parts(spans: Iterable[Span]) -> dict[RemoteSource, list[Range]]:
    return {source: ranges for source, ranges in by_source(spans).items() if isinstance(source, RemoteSource)}


def prefetch(spans: Iterable[Span]) -> None:
    """Fetch those that are behind a URL."""
    if wanted := remote_parts(spans):
        remote_source.prefetch(wanted)


def read_headers(spans: list[Span]) -> None:
    """Prepare for many small reads, from a URL or from a network mount."""
    if len(spans) > FEW:
        groups = by_source(spans)
        if remote := {
            source: ranges for source, ranges in groups.items() if isinstance(source, RemoteSource)
        }:
            remote_source.prefetch(remote)
        for source, ranges in groups.items():
            if isinstance(source, FileSource) and len(ranges) > FEW:
                source.read_ahead(ranges)
