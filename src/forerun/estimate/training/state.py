"""What one stage keeps of its weights, gradients and optimizer, and how data parallelism moves them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from forerun.estimate.training.units import Parameter
from forerun.graph.graph import Role
from forerun.graph.recipe import Layout, Recipe
from forerun.graph.tensor import BITS
from forerun.graph.work import Collective
from forerun.passes.training.driver import accumulates, reduces_each_micro_batch

_MIB = 2**20
_DDP_BUCKET_BYTES = _MIB, 25 * _MIB
"""The first, and the others."""
_MEGATRON_BUCKET = 40_000_000
_MEGATRON_BUCKET_PER_RANK = 1_000_000


class Copies(NamedTuple):
    """The devices that have the same parameters."""

    shards: int
    replicas: int
    """How many sets of `shards` there are."""
    stride: int


class State:
    def __init__(
        self, parameters: Sequence[Parameter], recipe: Recipe, layout: Layout, micro_batches: int
    ) -> None:
        self.parameters, self._recipe, self._layout = parameters, recipe, layout
        self.trained = sorted((each for each in parameters if each.state_bytes), key=lambda each: each.ready)
        self.reduces_each = reduces_each_micro_batch(recipe, layout)
        self.accumulates = accumulates(recipe, layout, micro_batches)
        self.gathers_each = self.reduces_each and (recipe.zero == 3 or recipe.style == "fsdp")
        """Whether weights are whole only while they are needed."""
        self._copies = {is_expert: self._copies_of(is_expert) for is_expert in (False, True)}

    def _copies_of(self, is_expert: bool) -> Copies:
        layout, recipe = self._layout, self._recipe
        stride = layout.expert_ranks if is_expert else layout.tp
        ranks = layout.stage // stride
        shards = (
            max(min((recipe.shard_size or layout.stage) * layout.tp // stride, ranks), 1)
            if recipe.zero
            else 1
        )
        return Copies(shards, ranks // shards, stride)

    @property
    def has_replicas(self) -> bool:
        return self._copies[False].replicas > 1

    def shards(self, parameter: Parameter) -> int:
        return self._copies[parameter.is_expert].shards

    def _share(self, parameter: Parameter, size: int) -> int:
        """Of some bytes that go with it. FSDP pads its rows to a multiple of the shards."""
        is_flat = self._recipe.style == "megatron" or parameter.is_expert or self._recipe.zero < 2
        rows = parameter.elements if is_flat else parameter.rows
        return -(-rows // self.shards(parameter)) * size // rows

    def gradient_bytes(self, parameter: Parameter) -> int:
        """As it is accumulated and sent."""
        dtype = self._recipe.gradient_dtype
        return parameter.elements * BITS[dtype] // 8 if dtype else parameter.weight_bytes

    def _master_bytes(self, parameter: Parameter) -> int:
        has_master = self._recipe.master_weights and parameter.state_bytes
        return 4 * parameter.elements if has_master and parameter.weight_bytes < 4 * parameter.elements else 0

    def reduced_bytes(self, parameters: Sequence[Parameter]) -> int:
        """Of the shards of their gradients. FSDP keeps those in the type in which it stores the weights."""
        sizes = (
            (self._master_bytes(each) or each.weight_bytes) if self._casts else self.gradient_bytes(each)
            for each in parameters
        )
        return sum(self._share(each, size) for each, size in zip(parameters, sizes, strict=True))

    @property
    def _casts(self) -> bool:
        """Whether the master weights are the only ones that are stored, and are cast as they are gathered."""
        return self._recipe.style != "megatron" and (self.gathers_each or self._recipe.zero == 3)

    def resident_bytes(self) -> dict[Role, int]:
        """What is there for the whole step."""
        recipe, sizes = self._recipe, defaultdict[Role, int](int)
        for each in self.parameters:
            master = self._master_bytes(each) * self._casts
            if self.gathers_each or recipe.zero == 3:
                sizes[""] += self._share(each, master or each.weight_bytes)
            if not self.gathers_each:
                sizes["buffer" if recipe.zero == 3 else ""] += each.weight_bytes
            sizes["optimizer"] += self._share(each, each.state_bytes - master)
        whole = sum(map(self.gradient_bytes, self.trained))
        sizes["gradient"] = whole * self.accumulates
        if recipe.style == "megatron":  # Transformer Engine hands autograd a dummy for each shape of gradient
            sizes["buffer"] += (
                sum({each.weight_bytes for each in self.trained if not each.is_expert}) * self.accumulates
            )
        elif not recipe.zero and self.has_replicas:  # DDP copies gradients into its buckets
            sizes["buffer"] += whole
        return sizes

    @property
    def update_ns(self) -> int:
        return sum(each.update_ns // self.shards(each) for each in self.trained)

    def buckets(self) -> list[list[Parameter]]:
        """The trained parameters that are reduced together, in the order in which that can start."""
        full, filling = list[list[Parameter]](), defaultdict[bool, list[Parameter]](list)
        sizes = defaultdict[bool, int](int)
        for each in self.trained:
            filling[each.is_expert].append(each)
            sizes[each.is_expert] += (
                each.elements if self._recipe.style == "megatron" else self.gradient_bytes(each)
            )
            if sizes[each.is_expert] >= self._bucket_size(is_first=not full):
                full.append(filling.pop(each.is_expert))
                del sizes[each.is_expert]
        return [*full, *filling.values()]

    def _bucket_size(self, is_first: bool) -> float:
        if self._recipe.style != "megatron":
            return _DDP_BUCKET_BYTES[not is_first]
        ranks = self._layout.dp * self._layout.cp
        return (
            max(_MEGATRON_BUCKET, _MEGATRON_BUCKET_PER_RANK * ranks) if "dp" in self._recipe.overlap else inf
        )

    def gathers(self, parameters: Sequence[Parameter]) -> Iterator[Collective]:
        for (shards, _, stride), own in self._by_copies(parameters):
            if shards > 1:
                size = sum(self._share(each, each.weight_bytes) for each in own)
                yield Collective("all_gather", size * shards, shards, stride)

    def reductions(self, parameters: Sequence[Parameter]) -> Iterator[Collective]:
        """Among the devices that share one copy, and then among the copies."""
        for (shards, replicas, stride), own in self._by_copies(parameters):
            size = sum(self._share(each, self.gradient_bytes(each)) for each in own)
            if shards > 1:
                yield Collective("reduce_scatter", size * shards, shards, stride)
            if replicas > 1:
                yield Collective("all_reduce", size, replicas, stride * shards)

    def _by_copies(self, parameters: Sequence[Parameter]) -> Iterator[tuple[Copies, list[Parameter]]]:
        for is_expert, copies in self._copies.items():
            if own := [each for each in parameters if each.is_expert == is_expert]:
                yield copies, own
