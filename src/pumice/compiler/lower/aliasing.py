"""Lets a step write its result over a tensor that no later step reads.

The steps are put in an order in which the other readers of that tensor come first, if there is one.
"""

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from pumice.compiler.lower.formulas import Flag, StoredTensor
from pumice.compiler.lower.lowering import Loop, Step
from pumice.graph.value import Value
from pumice.kernels.formula import Load
from pumice.kernels.map import MapTemplate
from pumice.kernels.matmul.template import MatmulTemplate
from pumice.kernels.rows import RowsTemplate

Aliases: TypeAlias = dict[StoredTensor, StoredTensor]
"""For a tensor, the one whose memory it takes over."""


def alias(
    steps: Sequence[Step | Loop], outputs: Collection[Value], updates: Mapping[Value, Value]
) -> tuple[list[Step | Loop], Aliases, frozenset[StoredTensor]]:
    """The steps without needless copies, the aliases, and those among them that only append.

    `updates` has the input that each of some outputs replaces.
    """
    if not updates and not any(isinstance(step, Step) and step.copies for step in steps):
        return list(steps), {}, frozenset()
    claims = [_claims(step, outputs, updates) for step in steps]
    kept, aliases = list[Step | Loop](), Aliases()
    for step, granted in _readers_first(steps, claims):
        aliases |= granted
        if not granted:
            kept.append(step)
        elif isinstance(step, Step) and not step.copies:
            kept.append(_in_place(step, granted))
    longer = (step.writes[0] for step in steps if isinstance(step, Step) and step.extends)
    return kept, aliases, frozenset(longer).intersection(aliases)


def _claims(
    step: Step | Loop, outputs: Collection[Value], updates: Mapping[Value, Value]
) -> Aliases:
    if isinstance(step, Loop):
        return {}
    if old := step.copies:
        (new,) = step.writes
        # Others may share the elements that an output was appended to, so nothing else writes it.
        return (
            {}
            if old.value in outputs or (step.extends and new.value not in outputs)
            else {new: old}
        )
    wanted = (
        (x, StoredTensor(updates[x.value], x.dtype)) for x in step.writes if x.value in updates
    )
    return {
        new: old for new, old in wanted if old.value not in outputs and _can_replace(step, old, new)
    }


def _can_replace(step: Step, old: StoredTensor, new: StoredTensor) -> bool:
    """Whether only the thread that writes an element of `new` reads that element of `old`."""
    folded = set[int]()
    match template := step.template:
        case MapTemplate(name="map"):  # the others write a part, over a copy
            writes = template.writes
        case MatmulTemplate():
            writes = template.epilogue
        case RowsTemplate(element_writes=()):
            writes = template.row_writes
            folded.update(template.formula.behind(*(fold.value for fold in template.folds)))
        case _:
            return False
    (offset,) = (write.offset for write in writes if step.buffers[write.slot] == new)
    return all(
        load.offset == offset and load.mask is None and position not in folded
        for position, load in enumerate(template.formula.steps)
        if isinstance(load, Load) and step.buffers[load.slot] == old
    )


def _in_place(step: Step, granted: Aliases) -> Step:
    """It reads the old elements through the buffer that it writes, so that drivers know."""
    slot, template = step.buffers.index, step.template
    moved = {slot(old): slot(new) for new, old in granted.items() if old in step.buffers}
    steps = tuple(
        replace(x, slot=moved[x.slot]) if isinstance(x, Load) and x.slot in moved else x
        for x in template.formula.steps
    )
    assert isinstance(template, MapTemplate | MatmulTemplate | RowsTemplate)
    return replace(step, template=replace(template, formula=replace(template.formula, steps=steps)))


def _readers_first(
    steps: Sequence[Step | Loop], claims: Sequence[Aliases]
) -> list[tuple[Step | Loop, Aliases]]:
    """Each step with the claims that it gets. One that waits in vain gives its claims up."""
    users = defaultdict[StoredTensor | Flag, set[int]](set)
    writers = defaultdict[StoredTensor | Flag, list[int]](list)
    followers, needs = [list[int]() for _ in steps], []
    for number, step in enumerate(steps):
        needs.append({writer for key in step.buffers for writer in writers[key]})
        for writer in needs[number]:
            followers[writer].append(number)
        for key in step.buffers:
            users[key].add(number)
        for key in step.writes:
            writers[key].append(number)
    claimants = defaultdict[StoredTensor | Flag, list[int]](list)
    for number, own in enumerate(claims):
        for old in own.values():
            claimants[old].append(number)

    def is_last(number: int, old: StoredTensor) -> bool:
        return len(users[old]) == (number in users[old])

    ready, waiting = [number for number, own in enumerate(needs) if not own], set[int]()
    order: list[tuple[Step | Loop, Aliases]] = []
    taken = set[StoredTensor]()
    while ready or waiting:
        if is_stuck := not ready:
            waiting.remove(number := min(waiting))
        else:
            number = heapq.heappop(ready)
        granted = {new: old for new, old in claims[number].items() if is_last(number, old)}
        if not is_stuck and len(granted) < len(claims[number]):
            waiting.add(number)
            continue
        order.append((steps[number], {new: x for new, x in granted.items() if x not in taken}))
        taken.update(granted.values())
        for key in steps[number].buffers:
            users[key].discard(number)
            for other in waiting.intersection(claimants[key]) if len(users[key]) <= 1 else ():
                waiting.remove(other)
                heapq.heappush(ready, other)
        for follower in followers[number]:
            needs[follower].discard(number)
            if not needs[follower]:
                heapq.heappush(ready, follower)
    return order
