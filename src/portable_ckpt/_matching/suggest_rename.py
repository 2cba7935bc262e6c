"""Proposing the `rename=` that would make a file fit. A proposal is only ever printed."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from .comparison import Comparison, Shapes
from .rules import prefixes

_MOST_RULES = 12
_MOST_RIVALS = 4


@dataclass
class Substitution:
    """A rename of whole segments, anywhere in a key."""

    segments: dict[str, str]

    def __call__(self, key: str) -> str:
        return ".".join(self.segments.get(segment, segment) for segment in key.split("."))

    def __repr__(self) -> str:
        return f'lambda key: ".".join({json.dumps(self.segments)}.get(s, s) for s in key.split("."))'


@dataclass
class Proposal:
    """A `rename` that might make a file fit, and has not been tried yet."""

    rename: dict[str, str] | Substitution
    rivals: list[str] = field(default_factory=list)  # other prefixes of the file that would fit as well


def proposals(comparison: Comparison) -> Iterator[Proposal]:
    loose = {key: comparison.file[key] for key in comparison.unexpected if key in comparison.file}
    wanted = {key: shape for key, shape in comparison.model.items() if key not in comparison.file}
    if not loose or not comparison.missing:
        return
    # A rule must leave alone the keys that already have their place.
    taken = {prefix for key in comparison.file if key not in loose for prefix in prefixes(key)}
    proposal = _by_suffix(loose, wanted, taken)
    assert isinstance(proposal.rename, dict)
    rules = proposal.rename | _by_order(*_remaining(loose, wanted, proposal.rename), taken)
    if 0 < len(rules) <= _MOST_RULES:
        yield Proposal(rules, proposal.rivals)
    elif 0 < len(proposal.rename) <= _MOST_RULES:
        yield proposal
    old, new = _only_in(loose, wanted), _only_in(wanted, loose)
    if 0 < len(old) == len(new) <= 4:
        yield Proposal(Substitution(dict(zip(old, new))))


def _by_suffix(loose: Shapes, wanted: Shapes, taken: set[str]) -> Proposal:
    """Each loose key votes for the prefixes of the wanted keys that share its shape and longest ending."""
    endings: dict[tuple[str, object], list[str]] = defaultdict(list)
    for key, shape in wanted.items():
        for prefix in prefixes(key):
            endings[key[len(prefix) :], shape].append(prefix)
    votes: Counter[tuple[str, str]] = Counter()
    for key, shape in loose.items():
        for old in prefixes(key):
            if candidates := endings.get((key[len(old) :], shape)):
                free = next((p for p in prefixes(key) if len(p) >= len(old) and p not in taken), key)
                if len(candidates) <= _MOST_RIVALS:
                    votes.update((free, new + free[len(old) :]) for new in candidates)
                break
    sizes = Counter(prefix for key in loose for prefix in (*prefixes(key), key))
    news, olds = defaultdict(list), defaultdict(list)
    for (old, new), count in votes.items():
        news[old, count].append(new)
        olds[new, count].append(old)
    rules: dict[str, str] = {}
    rivals: list[str] = []
    for (old, new), count in votes.most_common(4 * _MOST_RULES):
        whole = 2 * count > len(wanted)  # as when a file holds both a student and a teacher
        alone = len(news[old, count]) == 1 and len(olds[new, count]) == 1
        claimed = any(
            new == other and olds[new, count] == olds[new, votes[o, other]] for o, other in rules.items()
        )
        if old not in rules and not claimed and (whole or (alone and 2 * count > sizes[old])):
            if not whole and not _free(old, new, rules, loose, wanted):
                continue
            rules[old] = new
            rivals += [other for other in olds[new, count] if other != old]
    return Proposal(rules, rivals)


def _free(old: str, new: str, rules: dict[str, str], loose: Shapes, wanted: Shapes) -> bool:
    """Whether a rule only pairs keys that the earlier, better supported rules have left over."""
    rest, open_keys = _remaining(loose, wanted, rules)
    moved = [key for key in loose if key.startswith(old) and new + key[len(old) :] in wanted]
    return all(key in rest and new + key[len(old) :] in open_keys for key in moved)


def _remaining(loose: Shapes, wanted: Shapes, rules: dict[str, str]) -> tuple[Shapes, Shapes]:
    rest, wanted = {}, dict(wanted)
    for key, shape in loose.items():
        old = next((prefix for prefix in (key, *reversed(list(prefixes(key)))) if prefix in rules), None)
        if old is not None and (name := rules[old] + key[len(old) :]) in wanted:
            del wanted[name]
        else:
            rest[key] = shape
    return rest, wanted


def _by_order(loose: Shapes, wanted: Shapes, taken: set[str]) -> dict[str, str]:
    """Pair what is left by position, if every shape lines up."""
    if list(loose.values()) != list(wanted.values()) or None in loose.values():
        return {}
    rules: dict[str, str] = {}
    for key, name in zip(loose, wanted):
        (old, dot, leaf), (new, new_dot, new_leaf) = key.rpartition("."), name.rpartition(".")
        old, new = (old + dot, new + new_dot) if leaf == new_leaf and old + dot not in taken else (key, name)
        if rules.setdefault(old, new) != new:
            return {}
    return rules


def _only_in(keys: Shapes, others: Shapes) -> list[str]:
    theirs = {segment for key in others for segment in key.split(".")}
    return list({segment: None for key in keys for segment in key.split(".") if segment not in theirs})
