"""Working out the arguments with which a load would succeed, and proving them by trying."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from . import suggest_ignore, suggest_rename
from .comparison import Comparison
from .rules import Rename, Rules

_MOST_PATTERNS = 24


@dataclass
class Advice:
    """The arguments with which a refused load would succeed."""

    after: Comparison  # how the file fits with `rename`
    rename: Rename = None
    ignore: list[str] = field(default_factory=list)
    lenient: bool = False  # needs strict=False
    possible: bool = True
    moves: dict[tuple[str, str], list[str]] = field(default_factory=dict)  # the keys under each new rule
    rivals: list[str] = field(default_factory=list)


def advise(before: Comparison, rules: Rules, compare: Callable[[Rules], Comparison]) -> Advice:
    """`compare` matches the same file and model again, under other rules."""
    advice = Advice(before, rules.rename, list(rules.ignore))
    starts = [(before, rules.rename)]
    if rules.rename and before.missing:  # the caller's own rule may be what is wrong
        starts.append((compare(Rules(None, rules.ignore)), None))
        if starts[1][0].matched > before.matched:
            advice = Advice(starts[1][0], None, advice.ignore)
    for start, given in starts:
        for proposal in () if callable(given) else suggest_rename.proposals(start):
            if given and callable(proposal.rename):
                continue
            rename = {**given, **proposal.rename} if isinstance(given, Mapping) else proposal.rename  # type: ignore[dict-item]
            after = compare(Rules(rename, rules.ignore))
            # A few shapes line up by chance between any two models.
            credible = 2 * (after.matched + len(after.mismatched)) >= min(len(after.file), len(after.model))
            shorter = after.matched == advice.after.matched and sum(map(bool, advice.moves)) > 3
            if credible and (after.matched > advice.after.matched or shorter):
                advice = Advice(after, rename, advice.ignore, rivals=proposal.rivals)
                advice.moves = _moves(start.unexpected, proposal, after)

    after = advice.after
    unwanted = dict.fromkeys([*after.mismatched, *after.missing, *after.unexpected])
    kept = [key for key in after.file if key not in unwanted]
    extra = suggest_ignore.covering(unwanted, kept)
    if len(extra) > _MOST_PATTERNS and not after.required:
        advice.lenient, extra = True, suggest_ignore.covering(after.mismatched, kept)
    advice.ignore += extra
    advice.possible = after.matched > 0 and len(extra) <= _MOST_PATTERNS
    if advice.possible and extra:  # leaving keys out may upset a module's own loading code
        final = compare(Rules(advice.rename, advice.ignore))
        advice.possible = final.tolerable if advice.lenient else final.ok
    return advice


def _moves(
    keys: list[str], proposal: suggest_rename.Proposal, after: Comparison
) -> dict[tuple[str, str], list[str]]:
    rules = Rules(proposal.rename)
    anywhere = isinstance(proposal.rename, suggest_rename.Substitution)
    pairs = (
        proposal.rename.segments
        if isinstance(proposal.rename, suggest_rename.Substitution)
        else proposal.rename
    )
    ordered = sorted(pairs, key=len, reverse=True)
    moves = defaultdict(list)
    for key in keys:
        name = rules.renamed(key)
        if name != key and name in after.model and name not in after.mismatched:
            for old in ordered:
                if old in key.split(".") if anywhere else key.startswith(old):
                    moves[old, pairs[old]].append(key)
                    break
    return moves
