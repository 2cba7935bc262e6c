"""What the names of layers mean. This is all that inference knows of architectures."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

Words = frozenset[str]

NUMBER = re.compile(r"\d{1,9}", re.ASCII)

_SYNONYMS = {
    "q": "query wq",
    "k": "key wk",
    "v": "value wv",
    "out": "o wo output",
    "attn": "attention attentions att sa mha",
    "mlp": "ffn ff feedforward intermediate",
    "norm": "layernorm ln bn batchnorm rmsnorm groupnorm gn",
    "emb": "embed embedding embeddings embedder embeds",
    "tok": "token tokens word",
    "pos": "position positions positional pe",
    "mean": "mu",
    "var": "logvar std sigma",
    "cls": "class",
    "head": "classifier",
    "gate": "g",
    "enc": "encoder",
    "dec": "decoder",
    "vision": "visual image img",
    "text": "language txt llm",
    "pre": "before input in first",
    "post": "after final last",
}
_MEANINGS = {word: meaning for meaning, others in _SYNONYMS.items() for word in (meaning, *others.split())}
_PHRASES = {
    r"(post|after)_att(n|ention)|att(n|ention)_post": "postattn",  # which is often the norm of the *next* part
    r"cross_?att(n|ention)|enc(oder)?_(dec_)?att(n|ention)|multihead_attn|attn2": "cross_attn",
    r"feed_forward": "mlp",
    r"query_key_value|wqkv": "interleaved",  # fused head by head, so no plain split is right
    r"c_attn": "qkv",
    r"gate_up": "gateup",
    r"w3": "up",
    r"embed_out": "head",
    r"wte": "tok_emb",
    r"wpe": "pos_emb",
}
_PHRASE = re.compile(
    "|".join(rf"(?P<p{at}>(?<![a-z])({phrase})(?![a-z\d]))" for at, phrase in enumerate(_PHRASES))
)
_PHRASE_WORDS = {f"p{at}": word for at, word in enumerate(_PHRASES.values())}
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_MEANINGS |= {word: word for word in ("postattn", "cross", "interleaved", "gateup")}
_EMPTY = {
    "proj", "projection", "linear", "lin", "dense", "fc", "layer", "layers", "block", "blocks", "stage", "stages",
    "model", "module", "net", "base", "self", "to", "c", "d", "h", "w", "weight",
}  # fmt: skip

KINDS = frozenset({"norm", "conv"})  # these say no more than a layer's shape does
# Of no one task.
ANY_HEAD = frozenset({"head", "out", "post", "cls", "logi", "pred", "dec", "lm", "top", "old", "new"})
FUSED = {"qkv": ("q", "k", "v"), "kv": ("k", "v"), "gateup": ("gate", "up")}
_ROLES = [{"q", "k", "v", "out"}, {"gate", "up", "down"}]
_OTHER_LAYERS = [*_ROLES, {"qkv", "interleaved"}, {"emb", "out"}, {"emb", "head"}]
_OTHER_HALVES = [{"attn", "mlp"}]
_OTHER_TOWERS = [{"enc", "dec"}, {"vision", "text", "audi"}]


@functools.lru_cache(4096)
def words(segment: str) -> Words:
    """The words of one segment of a key, each spelled as its synonyms are. Others are cut to four letters."""
    text = _HUMP.sub("_", segment).lower()
    text = _PHRASE.sub(lambda found: _PHRASE_WORDS[str(found.lastgroup)], text)
    return frozenset(
        _MEANINGS.get(word, word[:4]) for word in re.findall(r"[^\W\d_]+", text) if word not in _EMPTY
    )


def words_of(segments: Iterable[str]) -> Words:
    return frozenset().union(*map(words, segments))


def contradict(*, last: tuple[Words, Words], parents: tuple[Words, Words]) -> bool:
    """Whether two layers' last words, or those of the modules around them, say that they are different things."""
    whole = last[0] | parents[0], last[1] | parents[1]
    return any(
        a & group and b & group and not a & b & group
        for (a, b), groups in ((last, _OTHER_LAYERS), (whole, _OTHER_HALVES), (parents, _OTHER_TOWERS))
        for group in groups
    )


def has_a_set_role(own: Words) -> bool:
    """Code bases declare such layers in any order, so their position tells nothing."""
    return any(own & group - {"out"} for group in _ROLES)


FIRST, LAST = -1.0, 3.0


def moment(meanings: Words) -> float | None:
    """When a layer runs within its block, if its name tells."""
    before, after = "pre" in meanings, bool(meanings & {"post", "out", "postattn"})
    for word, start in (("cross", 1), ("mlp", 2), ("attn", 0), ("postattn", 0)):
        if word in meanings:
            return start + (after - before) / 4
    return None if before == after else LAST if after else FIRST
