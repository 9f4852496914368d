"""The ways to run a training step that its engine accepts, with all that the user gave left as it is."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import gcd
from typing import Any, NamedTuple

from forerun.estimate.parallel import global_batch
from forerun.estimate.training.planning import MOST_PASSES, divisors
from forerun.estimate.training.schedules import rounds_of
from forerun.estimate.training.step import Plan
from forerun.graph.recipe import Layout
from forerun.graph.work import Attention, Weight, pieces
from forerun.graph.workload import Bindings, Workload
from forerun.hardware.network import Fleet
from forerun.passes.training.choices import recipe_of
from forerun.passes.training.sharding import experts_in
from forerun.passes.training.structure import blocks_of, in_blocks

Settings = dict[str, Any]
"""Arguments of `predict`."""

_LEAST_TOKENS = 512
"""Of a sequence, on each device that shares it."""
_UNEVEN_CHUNKS = (1, 2, 4)


class Candidate(NamedTuple):
    """All but what it recomputes."""

    settings: Settings
    plan: Plan


def fixes_split(given: Bindings) -> bool:
    """Whether the user asked to share out more than the batch."""
    return max(given.tp or 1, given.cp or 1, given.pp or 1, given.ep or 1) > 1


class Space:
    def __init__(self, workload: Workload, fleet: Fleet) -> None:
        self.workload, self._fleet, self._given = workload, fleet, workload.bindings
        self._recipe, graph = recipe_of(workload.bindings), workload.graph
        self.batch, self.length = global_batch(workload), workload.bindings.dims.get("seq", 0)
        self.layers, self.experts = len(blocks_of(in_blocks(workload))), experts_in(workload)
        weights = (op.outputs[0] for op in graph.ops if isinstance(op.work, Weight))
        self.dtype = self._given.dtype or max(weights, key=lambda spec: spec.size).dtype
        works = (work for op in graph.ops for work in pieces(op.work) if isinstance(work, Attention))
        self._heads = gcd(*(work.kv_heads for work in works))
        self._has_head = bool(workload.heads)
        in_head = (at for at in range(len(graph)) if graph.layer_at(at) in workload.heads)
        self._is_tied = self._has_head and not any(isinstance(graph.op_at(n).work, Weight) for n in in_head)
        self._is_megatron = self._recipe.style == "megatron"
        # Neither Megatron nor torchtitan has a setting to train only some weights.
        is_titan = self._recipe.style == "fsdp" and (
            fixes_split(self._given) or not self._recipe.trains_a_part
        )
        self.splits_layers = (self._is_megatron or is_titan) and workload.is_architecture and self._heads > 0
        """Whether it is Megatron or torchtitan. Other programs only share out the batch."""

    def _values(self, name: str, tried: Sequence[Any]) -> Sequence[Any]:
        return tried if (given := getattr(self._given, name)) is None else [given]

    def candidates(self) -> Iterator[Candidate]:
        """Of those that are alike but for one setting, the plainer comes first."""
        for layout in self.layouts():
            if self.batch % layout.dp:
                continue
            own = {axis: size for axis, size in layout._asdict().items() if size > 1}
            for size, chunks, others in product(
                self._values("micro_batch", divisors(self.batch // layout.dp)),
                self._virtual_stages(layout.pp),
                list(self._others(layout)),
            ):
                count, rest = divmod(self.batch // layout.dp, size)
                settings = own | {"micro_batch": size} | others
                settings |= {"virtual_stages": chunks} if chunks > 1 else {}
                if not rest and self._can_schedule(layout.pp, chunks, count):
                    yield Candidate(
                        settings, Plan(recipe_of(replace(self._given, **settings)), layout, count)
                    )

    def layouts(self) -> list[Layout]:
        """Those that use all devices or, if `dp` was given, as many as can be."""
        given, room = self._given, self._fleet.size // (self._given.dp or 1)
        sizes = divisors(room) if self.splits_layers else [1]
        tensors = [size for size in sizes if not self._heads % size and not self._fleet.server % size]
        contexts = [size for size in sizes if size == 1 or self.length >= size * _LEAST_TOKENS]
        is_one_stage = self._is_tied and not self._is_megatron  # torchtitan keeps a tied weight in one place
        stages = [size for size in sizes if size == 1 or (size <= self.layers and not is_one_stage)]
        found = []
        for tp, cp, pp in product(
            self._values("tp", tensors), self._values("cp", contexts), self._values("pp", stages)
        ):
            dp, rest = divmod(room, tp * cp * pp)
            parts = (2 * cp if cp > 1 else 1) * (tp if self._recipe.sequence_parallel else 1)
            if dp and (given.dp or not rest) and not self.length % parts:
                layout = Layout(tp, cp, given.dp or dp, pp)
                found += [layout._replace(ep=ep) for ep in self._values("ep", self._expert_sizes(layout))]
        most = max((layout.devices for layout in found), default=0)
        return [layout for layout in found if layout.devices == most]

    def _expert_sizes(self, layout: Layout) -> list[int]:
        """Experts stay whole. torchtitan spreads them over all devices that share a sequence, or more."""
        if not (self.experts and self.splits_layers):
            return [1]
        least = layout.tp * (1 if self._is_megatron else layout.cp)
        sizes = divisors(gcd(self.experts, layout.stage))
        return [size for size in sizes if not size % least or size == layout.tp == 1]

    def splits_evenly(self, chunks: int) -> bool:
        """Both engines can count the embedding and the head as a layer each."""
        return not (self.layers % chunks and (self.layers + 2) % chunks)

    def _virtual_stages(self, stages: int) -> Sequence[int]:
        given = self._given
        if stages == 1:
            return [1] * (given.pp == 1 or not (given.schedule or (given.virtual_stages or 1) > 1))
        sizes = range(1, (self.layers + 2) // stages + 1)
        tried = [size for size in sizes if self.splits_evenly(stages * size)]
        if not tried and (self._is_megatron or given.pp):
            tried = [size for size in _UNEVEN_CHUNKS if size in sizes]
        if given.schedule:
            tried = [size for size in tried if (size > 1) == (given.schedule == "interleaved")]
        return self._values("virtual_stages", tried)

    def _can_schedule(self, stages: int, chunks: int, count: int) -> bool:
        if stages == 1:
            return True
        if 2 * stages * chunks * count > MOST_PASSES or stages * chunks > self.layers + 2:
            return False
        if self._is_megatron:
            return chunks == 1 or not count % stages
        return count >= stages and (chunks == 1 or not count % rounds_of(stages, count))

    def _others(self, layout: Layout) -> Iterator[Settings]:
        recipe, copies = self._recipe, layout.dp * layout.cp
        stages = [1, 0] if self._is_megatron else [3, 2] if recipe.style == "fsdp" else [0, 3]
        if recipe.software == "megatron-lm" or copies == 1:
            stages = [recipe.zero]
        # torchtitan overlaps them only in compiled layers.
        can_overlap = self._is_megatron and layout.tp > 1 and recipe.sequence_parallel
        for zero, overlap, loss in product(
            self._values("zero", stages),
            self._values("overlap", [None, *["dp,tp"] * (can_overlap and "tp" not in recipe.overlap)]),
            self._values("loss", [None, *["fused", "chunked"] * (self._has_head and not self.splits_layers)]),
        ):
            for shards in self._values("shard_size", [None, *self._shard_sizes(layout, zero)]):
                if not shards or (zero and not copies % shards):
                    stated = None if zero == recipe.zero else zero
                    settings = {"zero": stated, "shard_size": shards, "overlap": overlap, "loss": loss}
                    yield {name: value for name, value in settings.items() if value is not None}

    def _shard_sizes(self, layout: Layout, zero: int) -> list[int]:
        """HSDP shards over whole servers, and over all devices that share a sequence or the experts."""
        if zero < 2 or self._recipe.style != "fsdp" or not self.splits_layers:
            return []
        groups = self._fleet.server, layout.tp * layout.cp, layout.ep
        sizes = divisors(layout.dp * layout.cp)[-2:0:-1]
        return [size for size in sizes if not any(size * layout.tp % group for group in groups)]

    def recomputations(self, plan: Plan) -> list[list[Settings]]:
        """What to try if it does not fit as it is. Along each list, steps get slower and need less memory."""
        if self._given.recompute or not self.layers:
            return []
        some: list[Settings] = []
        chunks = plan.chunks(self.layers + 2)
        if self._is_megatron and self.layers % len(chunks):
            # It recomputes the first layers of each chunk.
            places = [unit - max(chunk.start, 1) for chunk in chunks for unit in chunk][1:-1]
            lists = (
                ("full" if at < count else "none" for at in places) for count in range(1, max(places) + 1)
            )
            some = [{"recompute": ",".join(policies)} for policies in lists]
        else:
            if self._is_megatron:
                counts: Sequence[int] = range(len(chunks), self.layers, len(chunks))
            else:  # torchtitan recomputes every n-th layer
                counts = divisors(self.layers)[:-1] if self.splits_layers else range(1, self.layers)
            some = [{"recompute": "full", "recompute_layers": count} for count in counts]
        return [[*some, {"recompute": "full"}], *[[{"recompute": "selective"}]] * self.splits_layers]
