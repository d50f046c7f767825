"""The timed choices that this process knows: its own, the cache's, and those of loaded files."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torchconv.policy import Policy
from torchconv.problem import Shape
from torchconv.tuning import cache, measure
from torchconv.tuning.entries import Entry, Question, Uneven
from torchconv.tuning.memo import Memo

# For each layer, its entries by key, oldest first. Sizes borrow from each other, so these are few.
_Layers = Memo[dict[Hashable, Entry]]
_loaded: _Layers = Memo(capacity=None)
_searched: _Layers = Memo(capacity=None)
# Chosen while memory was short, so neither cached nor saved.
_cramped: _Layers = Memo(capacity=None)
_sizes: Memo[bool] = Memo(capacity=None)
_THOROUGHNESS = {"auto": 0, "quick": 1, "exhaustive": 2}


class Lead(NamedTuple):
    entry: Entry
    # Whether this software has checked this plan's results on this very problem.
    checked: bool
    # Whether a file that the user loaded has it for this very problem.
    loaded: bool = False


def leads(question: Question, policy: Policy) -> Iterator[Lead]:
    """The entries that may spare a search, in the order in which to try them."""
    for entry in _serving(_loaded, question, policy):
        yield Lead(entry, checked=False, loaded=entry.key == question.key)
    plain = question
    if "statistics" in question.problem:
        # Any plan can be followed by a pass that takes them.
        for entry in _serving(_loaded, plain := question.unmeasured(), policy):
            yield Lead(entry, checked=False, loaded=entry.key == plain.key)
    for earlier in _in_release_0_1(plain, policy):
        for entry in _serving(_loaded, earlier, policy):
            if entry.software.startswith("torchconv 0.1."):
                yield Lead(entry, checked=False, loaded=entry.key == earlier.key)
    if not measure.is_allowed(policy):
        return
    tried = _serving(_searched, question, policy)
    yield from (Lead(entry, entry.key == question.key) for entry in tried)
    # Another process may have searched in the meantime.
    _insert(_searched, cache.for_layer(question, policy.search == "exhaustive"), replacing=False)
    for entry in _serving(_searched, question, policy):
        if entry not in tried:
            yield Lead(entry, entry.key == question.key)
    yield from (Lead(entry, checked=False) for entry in _serving(_cramped, question, policy))


def _in_release_0_1(question: Question, policy: Policy) -> Iterator[Question]:
    """The other ways in which that may have asked it."""
    if isinstance(question, Uneven):
        yield (question := question.on_copy)
    if policy.auto_precision and policy.precision == "float32":
        # It said "tf32" wherever PyTorch's flag permitted it. Many such plans don't round.
        yield replace(question, options=question.options | {"precision": "tf32"})


def remember(entry: Entry, lasting: bool) -> None:
    _insert(_searched if lasting else _cramped, [entry])
    if lasting:
        cache.offer(entry)


def load(entries: Sequence[Entry]) -> None:
    for entry in entries:
        (_searched.get(entry.layer) or {}).pop(entry.key, None)
    _insert(_loaded, entries)


def may_have(input: Shape) -> bool:
    """Whether some entry in memory is for an input of this shape. Far quicker than `leads`."""
    return bool(_sizes.get(input))


def everything() -> list[Entry]:
    """Of entries with one key the searched one comes last, as the loaded one did not serve."""
    layers = (*_loaded.values(), *_searched.values())
    return [entry for layer in layers for entry in list(layer.values())]


def cramped() -> list[Entry]:
    """The choices that `everything` leaves out, because memory was short when they were made."""
    return [entry for layer in _cramped.values() for entry in list(layer.values())]


def _insert(layers: _Layers, entries: Iterable[Entry], replacing: bool = True) -> None:
    for entry in entries:
        layer = layers.put_if_absent(entry.layer, {})
        _sizes.put(tuple(entry.problem["input"]), True)
        known = layer.get(entry.key)
        if replacing or not known or _THOROUGHNESS[entry.search] > _THOROUGHNESS[known.search]:
            layer[entry.key] = entry


def _serving(layers: _Layers, question: Question, policy: Policy) -> list[Entry]:
    """The exact entry, then neighbours. The oldest leads, so later searches change no choice."""
    known = dict(layers.get(question.layer) or {})
    if policy.search == "quick" and layers is not _loaded:
        known = {key: entry for key, entry in known.items() if entry.search != "auto"}
    exact = list(filter(None, [known.get(question.key)]))
    if policy.search == "exhaustive" and not policy.deterministic:
        return [entry for entry in exact if entry.search == "exhaustive"]
    others = (entry for entry in known.values() if entry not in exact)
    return exact + [entry for entry in others if entry.is_near(question)]
