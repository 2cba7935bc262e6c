"""Working out the arguments with which a load would succeed, and proving them by trying."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from .._matching import globbing
from .._matching.advice import Advice
from .._matching.comparison import Comparison, Hints
from .._matching.rules import Named, Rename, Rules, strip
from .inference.doubts import doubt_about
from .inference.proposal import propose

Compare = Callable[[Rules], Comparison]

_MOST_PATTERNS = 24


def advise(before: Comparison, rules: Rules, compare: Compare, hints: Hints) -> Advice:
    """`compare` matches the same file and model again, under other rules."""
    advice = start = Advice.as_given(before, rules)
    for rival in _attempts(start, compare, hints):
        if rival.after.matched > advice.after.matched:
            advice = rival
        if advice.after.ok:
            break
    advice.drops_rules = not _includes(advice.rename, start.rename)
    return advice if advice.after.ok else _leaving_out_the_rest(advice, compare, hints)


def _includes(rename: Rename, given: Rename) -> bool:
    if isinstance(rename, Mapping) and isinstance(given, Mapping):
        return all(old in rename for old in given)
    return not given or rename is given


def _attempts(start: Advice, compare: Compare, hints: Hints) -> Iterator[Advice]:
    """From the smallest change to the caller's arguments to the largest."""
    yield from _inferred(start, compare, hints)
    # The caller's own rule may be what is wrong.
    if start.rename and (start.after.missing or start.after.firm):
        without = replace(start, rename=None, after=compare(Rules(None, start.ignore, start.adapt)))
        yield without
        yield from _inferred(without, compare, hints)


def _inferred(start: Advice, compare: Compare, hints: Hints) -> Iterator[Advice]:
    before = start.after
    if not (before.mismatched or (before.missing and before.unexpected)):
        return
    if (proposal := propose(before, start.rules, hints)) is None:
        return
    by_way: dict[Named, dict[str, None]] = defaultdict(dict)
    for key, how in proposal.adapt.items():
        by_way[how][key] = None
    adapt = dict(start.adapt)
    for how, keys in by_way.items():
        adapt |= dict.fromkeys(globbing.covering(keys, [key for key in before.model if key not in keys]), how)
    renames: list[Mapping[Any, Any]] = [proposal.rename]
    if hints.has_own_code and len(proposal.moves) > 1:  # given the right prefix, that code may do the rest
        widest = max(proposal.moves, key=lambda move: len(move.keys))
        renames.insert(0, {widest.old: widest.new})
    for rename in renames:
        after = compare(Rules(rename, start.ignore, adapt))
        # A few layers line up by chance between any two models, and more biases do.
        spoilt = {name.rpartition(".")[0] for name in after.mismatched} - {""}
        halves = sum(
            name.rpartition(".")[0] in spoilt for name in after.file.keys() - after.mismatched.keys()
        )
        if 2 * (after.matched - halves) >= min(len(after.file), len(after.model)):
            unfit = {strip(key) for key, name in after.names.items() if name in after.mismatched}
            moves = [replace(x, keys=[key for key in x.keys if key not in unfit]) for x in proposal.moves]
            moves = [move for move in moves if move.old in rename and move.keys]
            if rename is not proposal.rename and moves:
                alone = Rules(rename)
                moves[0].keys = [strip(key) for key in hints.keys if alone.renamed(key) != key]
            inferred = replace(start, after=after, rename=rename, adapt=adapt, moves=moves)
            yield replace(inferred, adapted=proposal.adapt, grown=proposal.grown, rivals=proposal.rivals)


def _leaving_out_the_rest(advice: Advice, compare: Compare, hints: Hints) -> Advice:
    after = advice.after
    # Another model, or another size of it.
    if after.matched < max(1, len(after.mismatched)) and not after.firm:
        return replace(advice, possible=False)
    if doubt := doubt_about(after, hints.embeddings, advice.grown):
        return replace(advice, possible=False, doubt=doubt)
    unwanted = dict.fromkeys([*after.mismatched, *after.missing, *after.unexpected])
    kept = [key for key in (*after.file, *after.model) if key not in unwanted]
    extra = globbing.covering(unwanted, kept)
    if lenient := len(extra) > _MOST_PATTERNS:
        extra = globbing.covering(after.mismatched, kept)
    advice = replace(advice, ignore=advice.ignore + extra, lenient=lenient)
    # Leaving keys out may upset a module's own loading code.
    final = compare(advice.rules) if extra else after
    works = final.tolerable if lenient else final.ok
    return replace(
        advice,
        final=final,
        possible=works and final.matched >= after.matched and len(extra) <= _MOST_PATTERNS,
    )
