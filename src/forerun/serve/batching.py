"""Continuous batching: which requests get how many tokens in a step.

docs/how-it-works/serving.md states the rules.
"""

from typing import NamedTuple

import numpy as np

from forerun.compiled import Flags, Indices, Int64s, inlined
from forerun.serve.blocks import Pool, find, give_name, hold, release, take

ARRIVED, ADMITTED, RETURNED, RUNNING, CHOSEN, PREEMPTED, BUDGET, STOPPED_BY, PREEMPTIONS, FOUND = range(10)
NOTHING, TOKENS, SEQUENCES, CACHE = range(4)
"""What stopped a step from admitting more."""


class Rules(NamedTuple):
    token_budget: int
    most_running: int
    block_size: int
    blocks_beside: int
    """What each running request holds whatever its length: windows, and the states of recurrent layers."""
    caches_prefixes: bool
    chunks_prompts: bool
    prompts_go_first: bool
    """Whether a step is of prompts alone while there are any."""
    admits_whole_prompts: bool
    """Whether all of a prompt must fit before it starts, and not just its first chunk."""
    output_reserved: float
    """The share of running requests' future blocks that admission leaves free."""


class Texts(NamedTuple):
    """Requests, in the order of their arrival."""

    prompt: Indices
    final: Indices
    """The length at which it ends."""
    shared_blocks: Indices
    """How many of its first blocks other requests may have too."""
    first_segment: Int64s
    segments: Int64s
    """The numbers of the pieces of text that those blocks are in."""
    segment_blocks: int


class Batch(NamedTuple):
    counts: Int64s
    length: Indices
    computed: Indices
    slot: Indices
    """Per request: its row of `blocks` while it runs, and else -1."""
    awaits_token: Flags
    """Per request: whether its next step needs the result of one that has not ended."""
    running: Indices
    returned: Indices
    """Those that were preempted and wait. The last is the front of the queue."""
    free_slots: Indices
    blocks: Indices
    held: Indices
    named: Indices
    chosen: Indices
    tokens: Indices
    """These two are of the latest step, in the order served."""
    found: Indices
    """For each of those that it admitted, the tokens that were in the cache; -1 for the others."""


def new_batch(texts: Texts, rules: Rules) -> Batch:
    count, slots = len(texts.prompt), min(rules.most_running, len(texts.prompt))

    def numbers(size: int, fill: int = 0) -> Indices:
        return np.full(size, fill, np.int32)

    return Batch(
        counts=np.zeros(10, np.int64),
        length=texts.prompt.copy(),
        computed=numbers(count),
        slot=numbers(count, -1),
        awaits_token=np.zeros(count, np.bool_),
        running=numbers(slots),
        returned=numbers(count),
        free_slots=np.arange(slots, dtype=np.int32),
        blocks=np.empty((slots, -(-int(texts.final.max()) // rules.block_size)), np.int32),
        held=numbers(slots),
        named=numbers(slots),
        chosen=numbers(slots),
        tokens=numbers(slots),
        found=numbers(slots),
    )


@inlined
def _blocks_for(rules: Rules, tokens: int) -> int:
    return (tokens + rules.block_size - 1) // rules.block_size


@inlined
def _room(rules: Rules, pool: Pool, batch: Batch) -> int:
    return int(pool.free[0] - rules.blocks_beside * batch.counts[RUNNING])


@inlined
def _name(texts: Texts, request: int, index: int) -> int:
    """Requests and shared pieces of text are numbered in turn, and the low bits count their blocks."""
    if index >= texts.shared_blocks[request]:
        return (2 * int(request)) << 24 | index
    segment = texts.segments[texts.first_segment[request] + index // texts.segment_blocks]
    return int((2 * segment + 1) << 24 | index % texts.segment_blocks)


@inlined
def vacate(pool: Pool, batch: Batch, request: int) -> None:
    """The caller takes it off the running list."""
    slot = batch.slot[request]
    for index in range(batch.held[slot] - 1, -1, -1):
        release(pool, batch.blocks[slot, index])
    batch.counts[RUNNING] -= 1
    batch.free_slots[batch.counts[RUNNING]] = slot
    batch.slot[request] = -1


@inlined
def _serve(
    texts: Texts, rules: Rules, pool: Pool, batch: Batch, request: int, tokens: int, found: int
) -> None:
    slot, end = batch.slot[request], batch.computed[request] + tokens
    while batch.held[slot] * rules.block_size < end:
        batch.blocks[slot, batch.held[slot]] = take(pool)
        batch.held[slot] += 1
    while rules.caches_prefixes and (batch.named[slot] + 1) * rules.block_size <= end:
        give_name(pool, batch.blocks[slot, batch.named[slot]], _name(texts, request, int(batch.named[slot])))
        batch.named[slot] += 1
    at = batch.counts[CHOSEN]
    batch.chosen[at], batch.tokens[at], batch.found[at] = request, tokens, found
    batch.counts[CHOSEN] += 1
    batch.counts[BUDGET] -= tokens


@inlined
def _serve_running(texts: Texts, rules: Rules, pool: Pool, batch: Batch, fewest_tokens: int) -> None:
    """Oldest first. One that lacks blocks takes those of the newest."""
    counts, at = batch.counts, 0
    while at < counts[RUNNING] and counts[BUDGET] > 0:
        request = batch.running[at]
        at += 1
        left = batch.length[request] - batch.computed[request]
        if left < fewest_tokens:
            continue
        tokens = min(int(left), int(counts[BUDGET]))
        lacking = batch.computed[request] + tokens - batch.held[batch.slot[request]] * rules.block_size
        while lacking > 0 and _blocks_for(rules, lacking) > _room(rules, pool, batch):
            last = batch.running[counts[RUNNING] - 1]
            vacate(pool, batch, last)
            batch.computed[last], batch.returned[counts[RETURNED]] = 0, last
            counts[RETURNED] += 1
            counts[PREEMPTED] += 1
            if last == request:
                return
        _serve(texts, rules, pool, batch, request, tokens, -1)


@inlined
def _future_blocks(texts: Texts, rules: Rules, request: int, held: int) -> float:
    return rules.output_reserved * max(_blocks_for(rules, int(texts.final[request])) - held, 0)


@inlined
def _admit(texts: Texts, rules: Rules, pool: Pool, batch: Batch) -> int:
    """In the order of the queue: nobody overtakes. Returns what stopped it."""
    counts, promised, has_prompt = batch.counts, -1.0, False
    while counts[RETURNED] > 0 or counts[ADMITTED] < counts[ARRIVED]:
        is_back = counts[RETURNED] > 0
        request = int(batch.returned[counts[RETURNED] - 1]) if is_back else int(counts[ADMITTED])
        length = int(batch.length[request])
        if length >= texts.final[request]:  # its last token came as it was preempted
            counts[RETURNED] -= 1
            continue
        if counts[RUNNING] >= len(batch.running):
            return SEQUENCES
        if counts[BUDGET] <= 0 or batch.awaits_token[request]:
            return TOKENS
        slot, hits, revived = batch.free_slots[counts[RUNNING]], 0, 0
        while rules.caches_prefixes and (hits + 1) * rules.block_size < length:
            block = find(pool, _name(texts, request, hits))
            if block < 0:
                break
            batch.blocks[slot, hits] = block
            hits, revived = hits + 1, revived + int(pool.holders[block] == 0)
        found = hits * rules.block_size
        tokens = min(length - found, int(counts[BUDGET])) if rules.chunks_prompts else length - found
        if tokens > counts[BUDGET] and has_prompt:
            return TOKENS
        if promised < 0:
            promised = 0.0
            for at in range(counts[RUNNING] if rules.output_reserved > 0 else 0):
                other = batch.running[at]
                promised += _future_blocks(texts, rules, other, int(batch.held[batch.slot[other]]))
        whole = _blocks_for(rules, length if rules.admits_whole_prompts else found + tokens)
        needed = whole - hits + revived + rules.blocks_beside + _future_blocks(texts, rules, request, whole)
        if needed + promised > _room(rules, pool, batch):
            return CACHE
        counts[RETURNED] -= int(is_back)
        counts[ADMITTED] += int(not is_back)
        counts[FOUND] += 0 if is_back else found
        for index in range(hits):
            hold(pool, batch.blocks[slot, index])
        batch.running[counts[RUNNING]], batch.slot[request], batch.computed[request] = request, slot, found
        batch.held[slot] = batch.named[slot] = hits
        counts[RUNNING] += 1
        _serve(texts, rules, pool, batch, request, tokens, found)
        promised, has_prompt = promised + _future_blocks(texts, rules, request, int(batch.held[slot])), True
    return NOTHING


@inlined
def plan(texts: Texts, rules: Rules, pool: Pool, batch: Batch) -> None:
    counts = batch.counts
    counts[CHOSEN], counts[PREEMPTED], counts[BUDGET] = 0, 0, rules.token_budget
    for turn in range(2 if rules.prompts_go_first else 1):
        if counts[CHOSEN] == 0:
            _serve_running(texts, rules, pool, batch, 2 if rules.prompts_go_first and turn == 0 else 1)
            if counts[PREEMPTED] > 0:
                counts[STOPPED_BY] = CACHE
            elif turn == 0:
                counts[STOPPED_BY] = _admit(texts, rules, pool, batch)
    counts[PREEMPTIONS] += counts[PREEMPTED]
