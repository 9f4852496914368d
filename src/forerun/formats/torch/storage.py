"""Tensors as they are stored. A program shows a tied, packed, wrapped or sparse one as plain and dense."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from forerun.errors import some_of, suggest
from forerun.formats import messages
from forerun.formats.torch import rules
from forerun.formats.torch.ops import OpMaker
from forerun.formats.torch.outline import ATEN, INNER_TENSOR, Call, Meta, Outline, Signature, Source, Storage
from forerun.graph.tensor import BITS

ENTRIES = ".entries"
"""After the name of a sparse tensor, the dimension that says how many elements it stores."""

_INDEX_BYTES = 8
_PICKLE_BYTES = 4096  # what torch.save adds to the tensors inside a wrapper, at most
_WEIGHT_ARGUMENTS = ("weight", "mat2", "other", "batch2", "packed_weights")
_PACKED_PRODUCTS = ("_weight_int", "_dyn_quant_matmul", "_mixed_dtypes_linear")
_PRODUCTS = ("linear", "conv", "embedding", "mm", "addmm", "matmul", "bmm", "_int_mm", "_scaled_mm")
_RIGHT_SHIFTS = ("__rshift__", "bitwise_right_shift")
_SPARSE_PARTS = ("values", "indices")


class Held(NamedTuple):
    """What is known, beside the program, of a tensor that is there before the run."""

    place: Hashable = None
    """Equal for tensors that share their memory."""
    storage: Storage | None = None
    is_pickled: bool = False
    """Then `storage` has the size of the pickle."""


def as_stored(
    outline: Outline, held: Mapping[str, Held], maker: OpMaker, entries: Mapping[str, int]
) -> Outline:
    """Of a flat outline. `entries` is by the name of a dimension. What had to be assumed is in `doubts`."""
    outline = _with_ties(outline, held)
    doubts: list[str] = []
    storages = _wrapped(outline, held, maker, doubts)
    storages |= _sparse(outline, storages, maker, entries, doubts)
    counts = _packed(outline, storages, maker, doubts)
    for name, count in counts.items():
        storages[name] = storages.get(name, Storage())._replace(parameters=count)
    outline = outline._replace(doubts=[*outline.doubts, *doubts])
    if not storages:
        return outline

    def stored(tensors: Sequence[str], metas: Sequence[Meta]) -> tuple[Meta, ...]:
        return tuple(meta._replace(storage=storages.get(t)) for t, meta in zip(tensors, metas, strict=True))

    sources = [
        Source(name, "parameter" if name in counts else role, *stored([name], [meta]))
        for name, role, meta in outline.sources
    ]
    calls = [
        call._replace(
            signature=call.signature._replace(
                inputs=stored(call.inputs, call.signature.inputs),
                outputs=stored(call.outputs, call.signature.outputs),
            )
        )
        for call in outline.calls
    ]
    return outline._replace(sources=sources, calls=calls)


def _with_ties(outline: Outline, held: Mapping[str, Held]) -> Outline:
    """Of the names for one piece of memory, one stays a source. Others that are read become views of it."""
    reads = Counter([*outline.outputs, *(tensor for call in outline.calls for tensor in call.inputs)])
    stored = [source for source in outline.sources if source.role != "input"]
    owners: dict[Hashable, Source] = {}
    spare_reads: Counter[Meta] = Counter()
    tied, views = set(), []
    for source in sorted(stored, key=lambda source: (not reads[source.name], source.role != "parameter")):
        name, role, meta = source
        if (place := held.get(name, Held()).place) is None:
            # Export sends the reads of a tied parameter to one of its names, which is all there is to go by.
            if role == "parameter":
                spare_reads[meta] += reads[name] - 1
                if not reads[name] and spare_reads[meta] >= 0:
                    tied.add(name)
        elif (owner := owners.setdefault(place, source)) is not source:
            tied.add(name)
            if reads[name]:
                view = Signature(ATEN, "alias", ("self",), (owner.meta,), (meta,))
                views.append(Call(name, view, (owner.name,), (name,)))
    sources = [source for source in outline.sources if source.name not in tied]
    return outline._replace(sources=sources, calls=[*views, *outline.calls])


def _wrapped(
    outline: Outline, held: Mapping[str, Held], maker: OpMaker, doubts: list[str]
) -> dict[str, Storage]:
    """Those that are known from beside the program, and their views."""
    storages = {name: storage for name, (_, storage, _) in held.items() if storage}
    if not storages:
        return {}
    inner: dict[str, dict[Signature, int]] = defaultdict(dict)
    opaque: dict[str, None] = {}
    for call in outline.calls:
        signature = call.signature
        for tensor in (t for t in call.inputs if t in storages and storages[t].entries is None):
            if signature.type == INNER_TENSOR:
                inner[tensor][signature] = maker.spec(signature.outputs[0]).bytes
            elif rules.may_view(signature) and _keeps_size(signature, maker, dtype=True):
                storages[call.outputs[0]] = storages[tensor]
            elif not storages[tensor].product_dtype:
                opaque[tensor] = None
    if opaque:
        doubts.append(
            f"the kernels of a tensor subclass are not known ({some_of(opaque, 2)}): "
            "its ops count as dense ones that read its stored bytes"
        )
    sized_by_pickle = []
    for name in (name for name, each in held.items() if each.is_pickled):
        if 0 <= (storages[name].bytes or 0) - (size := sum(inner[name].values())) <= _PICKLE_BYTES and size:
            storages[name] = Storage(size)
        else:
            sized_by_pickle.append(name)
    if sized_by_pickle:
        doubts.append(
            "the file stores a tensor subclass as a pickle, whose size is used as the tensor's "
            f"({some_of(sized_by_pickle, 2)}); for exact bytes, give forerun.predict the module"
        )
    return storages


def _keeps_size(signature: Signature, maker: OpMaker, *, dtype: bool = False) -> bool:
    """Whether its one result has as many elements as its first input, and with `dtype` as many bytes."""
    if len(signature.outputs) != 1:
        return False
    x, y = maker.spec(signature.inputs[0]), maker.spec(signature.outputs[0])
    return x.bytes == y.bytes if dtype else x.size == y.size


def _sparse(
    outline: Outline,
    known: Mapping[str, Storage],
    maker: OpMaker,
    entries: Mapping[str, int],
    doubts: list[str],
) -> dict[str, Storage]:
    storages: dict[str, Storage] = {}
    taken_as_full = []

    def enter(name: str, meta: Meta, found: Storage | None) -> None:
        spec = maker.spec(meta)
        if (count := entries.get(name + ENTRIES)) is not None:
            messages.check_extents(messages.flag("dim", name + ENTRIES, count), [count, spec.size - count])
            found = Storage(count * (BITS[spec.dtype] // 8 + _INDEX_BYTES * len(spec.dims)), count)
        if not found:
            taken_as_full.append(name)
        storages[name] = found or Storage(spec.bytes, spec.size)

    for name, _, meta in outline.sources:
        if meta.is_sparse:
            enter(name, meta, known.get(name))
    for call in outline.calls:
        for name, meta in zip(call.outputs, call.signature.outputs, strict=True):
            if meta.is_sparse:
                enter(name, meta, _made_sparse(call, storages, maker))
        if call.signature.type.endswith(_SPARSE_PARTS) and not storages.keys().isdisjoint(call.inputs):
            doubts.append(
                f'torch.export records no size for the parts of a sparse tensor, so work on "{call.name}" '
                "is missed"
            )
    names = [name + ENTRIES for name in storages]
    if unknown := next((name for name in entries if name not in names), None):
        raise messages.unknown_dimension(unknown, suggest(unknown, names))
    if taken_as_full:
        remedy = messages.flag("dim", taken_as_full[0] + ENTRIES, "N")
        doubts.append(
            f"sparse tensors count as dense ({some_of(taken_as_full, 2)}); give their entries with {remedy}"
        )
    if len(storages) > len(taken_as_full):
        doubts.append("sparse ops count their stored entries, but are timed at the rates of dense kernels")
    return storages


def _made_sparse(call: Call, storages: Mapping[str, Storage], maker: OpMaker) -> Storage | None:
    """None if the number of entries depends on data."""
    signature = call.signature
    if "values" in signature.operands and signature.type.lstrip("_").startswith("sparse_"):
        specs = [maker.spec(meta) for meta in signature.inputs]
        return Storage(sum(spec.bytes for spec in specs), specs[signature.operands.index("values")].size)
    read = [storages[tensor] for tensor in call.inputs if tensor in storages]
    mixes = signature.type.endswith(("mm", "matmul")) and "sampled" not in signature.type
    if len(read) != 1 or mixes or not _keeps_size(signature, maker):
        return None
    ((size, count, *_),), (before, after) = read, (signature.inputs[0].dtype, signature.outputs[0].dtype)
    return Storage((size or 0) + (count or 0) * (BITS[after] - BITS[before]) // 8, count)


def _packed(
    outline: Outline, storages: Mapping[str, Storage], maker: OpMaker, doubts: list[str]
) -> dict[str, int]:
    """The parameters in each narrow tensor that a product reads as its weight, and 0 in scales and offsets.

    The product may read it as it is, or after ops that unpack it and read nothing but stored tensors.
    """
    specs = {name: maker.spec(meta) for name, role, meta in outline.sources if role != "input"}
    narrow = {name for name, spec in specs.items() if spec.dtype.endswith("int32") or BITS[spec.dtype] == 8}
    narrow -= {name for name in narrow if specs[name].dtype == "bool" or name in storages}
    made_from = {name: frozenset([name]) for name in specs}
    counts: dict[str, int] = {}
    unpacked: set[str] = set()
    for call in outline.calls:
        signature = call.signature
        if not signature.type.startswith((*_PRODUCTS, *_PACKED_PRODUCTS)):
            if all(tensor in made_from for tensor in call.inputs):
                roots = frozenset[str]().union(*(made_from[tensor] for tensor in call.inputs))
                made_from |= dict.fromkeys(call.outputs, roots)
                unpacked |= roots & narrow if signature.type in _RIGHT_SHIFTS else set()
            continue
        operands = dict(zip(signature.operands, zip(call.inputs, signature.inputs, strict=True), strict=True))
        tensor, meta = next((operands[name] for name in _WEIGHT_ARGUMENTS if name in operands), ("", None))
        if not meta or not (roots := made_from.get(tensor, frozenset())):
            continue
        weight = max(sorted(roots), key=lambda name: specs[name].bytes)
        if signature.type.startswith(_PACKED_PRODUCTS):
            count = maker.spec(signature.inputs[0]).dims[-1] * maker.spec(signature.outputs[0]).dims[-1]
        elif weight in narrow:
            count = max(specs[weight].size, maker.distinct_elements(meta))
        else:
            continue
        scales = [
            made_from.get(t, ()) for name, (t, _) in operands.items() if re.search("[Ss]cale|Zeros", name)
        ]
        for name in roots.union(*scales):
            counts.setdefault(name, 0)
        counts[weight] = count
    if missed := sorted(name for name in unpacked - counts.keys() if len(specs[name].dims) > 1):
        doubts.append(f"the parameters in these packed tensors are not known ({some_of(missed, 2)})")
    return counts
