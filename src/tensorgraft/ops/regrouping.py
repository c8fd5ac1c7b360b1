"""Many tensors into one and one into many: which go together, and under what names."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorgraft import arithmetic
from tensorgraft.checkpoint import Checkpoint, Entry
from tensorgraft.errors import EditError, PatternError, refuse
from tensorgraft.ops.selection import Patterns, choose, collected, listed, refuse_quantised
from tensorgraft.ops.slots import combinations, slots_of, spelled
from tensorgraft.pattern import Match, Pattern, Template
from tensorgraft.pattern.tokens import tokens
from tensorgraft.tensor import Tensor
from tensorgraft.text import natural, some

Named = list[tuple[str, Entry]]


def operands(
    checkpoint: Checkpoint,
    patterns: Sequence[str],
    doing: str,
    where: Patterns = None,
    exclude: Patterns = None,
) -> Mapping[str, Entry]:
    """The entries that an operation works on. None of them may be part of a quantised weight."""
    if not patterns:
        raise PatternError(f"{doing} needs a pattern; '*' matches every tensor")
    chosen = choose(checkpoint, patterns, where=where, exclude=exclude, whole_groups=False).entries
    refuse_quantised(checkpoint, chosen, doing)
    checkpoint.open_shards(chosen)
    return chosen


def matches(patterns: Sequence[str], names: Collection[str]) -> Iterator[Match]:
    """How each name matches the first of the patterns that takes it."""
    compiled = [Pattern(text) for text in patterns]
    for name in names:
        yield next(match for pattern in compiled if (match := pattern.match(name)))


def in_place_of(
    checkpoint: Checkpoint, made: Mapping[str, Named], used: Collection[str], doing: str
) -> dict[str, Entry]:
    """All entries but the used, with what was made from a name where that name was."""
    named: Named = []
    for name, entry in checkpoint.entries.items():
        if name not in used:
            named.append((name, entry))
        named += made.get(name, [])
    return collected(named, doing)


def combined(
    checkpoint: Checkpoint,
    patterns: Sequence[str],
    exclude: Patterns,
    to: str,
    combine: Callable[[Sequence[Tensor]], Tensor],
    doing: str,
) -> dict[str, Entry]:
    """All entries, with the tensors that `to` gives one name replaced by `combine` of them."""
    chosen = operands(checkpoint, patterns, doing, exclude=exclude)
    once = functools.cache(combine)  # what was tied stays tied
    made: dict[str, Named] = {}
    problems = []
    for target, names in _groups(patterns, chosen, Template(to), doing).items():
        first, *others = (chosen[name] for name in names)
        try:
            tensor = once(tuple(chosen[name].tensor for name in names))
        except EditError as error:
            problems.append(f"{target!r} from {some(map(repr, names), 3)}: {error}")
        else:
            entry = first.holding(tensor, *others)._replace(implied=False)
            made.setdefault(names[0], []).append((target, entry))
    refuse(f"cannot {doing}:", problems)
    return in_place_of(checkpoint, made, chosen, doing)


def divided(
    checkpoint: Checkpoint,
    patterns: Sequence[str],
    exclude: Patterns,
    to: Patterns,
    divide: Callable[[Tensor], Sequence[Tensor]],
    doing: str,
) -> dict[str, Entry]:
    """All entries, with each match replaced by its parts under the names that `to` gives.

    A word in braces that the pattern does not capture numbers the parts from 0.
    """
    chosen = operands(checkpoint, patterns, doing, exclude=exclude)
    templates, once = [Template(text) for text in listed(to)], functools.cache(divide)
    made: dict[str, Named] = {}
    problems = []
    for match in matches(patterns, chosen):
        entry = chosen[match.name]._replace(implied=False)
        try:
            parts = once(entry.tensor)
            names = [name for t in templates for name in _part_names(t, match, len(parts))]
            if len(names) != len(parts):
                raise EditError(f"it has {len(parts):,} parts, but `to` names {len(names):,}")
        except EditError as error:
            problems.append(f"{match.name!r}: {error}")
        else:
            made[match.name] = list(zip(names, map(entry.holding, parts), strict=True))
    refuse(f"cannot {doing}:", problems)
    return in_place_of(checkpoint, made, chosen, doing)


class _Uses(NamedTuple):
    """What a template takes from a match."""

    captures: set[str]
    choices: int
    stars: int


def _uses(template: Template) -> _Uses:
    parts = list(tokens(template.text))
    braces = [content for kind, content in parts if kind == "braces"]
    sums = [content for content in braces if "," not in content and ".." not in content]
    captures = {name for text in sums for name in arithmetic.names_in(text)}
    return _Uses(captures, len(braces) - len(sums), sum(kind == "star" for kind, _ in parts))


def _part_names(template: Template, match: Match, count: int) -> list[str]:
    uses = _uses(template)
    free = uses.captures - match.captures.keys()
    if len(free) != 1 or uses.choices > len(match.pattern.choices):
        return template.expand(match)
    (counter,) = free
    return [template.fill(match, {counter: str(number)}) for number in range(count)]


def _groups(
    patterns: Sequence[str], names: Collection[str], template: Template, doing: str
) -> dict[str, list[str]]:
    """The names behind each new name, in order. An incomplete group is an error."""
    problems: list[str] = []
    parts = [_members(Pattern(text), names, template, problems) for text in patterns]
    groups: dict[str, list[str]] = {target: [] for part in parts for target in part}
    for target, members in groups.items():
        for text, part in zip(patterns, parts, strict=True):
            members += part.get(target, [])
            if target not in part:
                problems.append(f"{target!r} lacks a match for {text!r}")
    refuse(f"cannot {doing} an incomplete group, or across a gap in the numbering:", problems)
    return groups


def _members(
    pattern: Pattern, names: Collection[str], template: Template, problems: list[str]
) -> dict[str, list[str]]:
    """One pattern's names behind each new name. They differ in the slots that it leaves out."""
    captures, choices, stars = _uses(template)
    kept = {*captures, *list(pattern.choices)[:choices], *pattern.stars[:stars]}
    varying = [slot for slot in slots_of(pattern) if slot.group not in kept]
    found: dict[str, dict[tuple[str, ...], list[str]]] = {}
    examples: dict[str, Match] = {}
    for match in filter(None, map(pattern.match, names)):
        target, key = template.fill(match), tuple(slot.value(match) for slot in varying)
        found.setdefault(target, {}).setdefault(key, []).append(match.name)
        examples.setdefault(target, match)
    keys = {key for members in found.values() for key in members}
    values = [slot.values({key[i] for key in keys}) for i, slot in enumerate(varying)]
    expected = list(combinations(pattern, values))
    for target, match in examples.items():
        if absent := [key for key in expected if key not in found[target]]:
            fixed = match.found.groupdict("")
            spellings = (
                spelled(pattern, fixed | {s.group: v for s, v in zip(varying, key, strict=True)})
                for key in absent[:3]
            )
            more = f" and {len(absent) - 3:,} more" if absent[3:] else ""
            problems.append(
                f"{target!r} lacks {some(repr(s + match.rest) for s in spellings)}{more}"
            )
    return {
        target: [name for key in expected for name in sorted(members.get(key, []), key=natural)]
        for target, members in found.items()
    }
