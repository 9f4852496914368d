"""Open the batch of a program that was exported with a fixed one, by following it from the inputs.

The batch lies in one axis of a tensor, perhaps merged with others, as in [batch × windows, 49, 96]. It
spreads forward through each call, and backward into what must match it, such as an expanded class token.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from heapq import heappop, heappush
from math import prod
from typing import NamedTuple

from forerun.errors import InputError
from forerun.formats.batch_axis import Place, reshaped
from forerun.formats.sizes import Size, evaluate
from forerun.formats.torch.axes import Axes, axes_of, keeps_layout
from forerun.formats.torch.ops import OpMaker
from forerun.formats.torch.outline import ATEN, OWN, Call, Meta, Outline, Signature
from forerun.formats.torch.rules import may_view, writes_in_place
from forerun.graph.work import View

BATCH = "batch"
_WAY_ON = 'export it with a dynamic batch: dynamic_shapes=({0: torch.export.Dim("batch")},)'
_VIEWS = ("view", "_unsafe_view", "view_as")
_RESHAPES = (*_VIEWS, "view_copy", "reshape", "reshape_as", "flatten", "unflatten", "ravel")
_STATED_SIZES = ("size", "shape", "sizes")


def fixed_batch(outline: Outline) -> int | None:
    """The first dimension that all inputs share, scalars aside."""
    leading = {meta.sizes[0] for _, role, meta in outline.sources if role == "input" and meta.sizes}
    return size if len(leading) == 1 and isinstance(size := leading.pop(), int) and size else None


def with_open_batch(outline: Outline, batch: int, values: Mapping[str, int]) -> Outline:
    """A flat outline whose sizes are multiples of `BATCH`. Its other symbols take their `values`."""
    follower = _Follower(outline, batch, values)
    try:
        follower.follow()
        return follower.opened()
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise follower.refusal(f"a call has arguments that are not understood ({error!r})") from None


class _Link(NamedTuple):
    tensor: str
    place: Place
    optional: bool = False
    """It has an extent of 1 and may be broadcast, so a batch of 1 does not show whether it has the batch."""


class _Follower:
    def __init__(self, outline: Outline, batch: int, values: Mapping[str, int]) -> None:
        self._outline, self._batch, self._values = outline, batch, values
        self._metas = {name: meta for name, _, meta in outline.sources}
        self._maker: dict[str, Call] = {}
        self._touching: dict[str, list[int]] = defaultdict(list)
        for number, call in enumerate(outline.calls):
            self._metas.update(zip(call.outputs, call.signature.outputs, strict=True))
            self._maker.update(dict.fromkeys(call.outputs, call))
            for tensor in (*call.inputs, *call.outputs):
                self._touching[tensor].append(number)
        self._places: dict[str, Place] = {}
        self._pending: list[int] = []
        self._growing: dict[_Link, bool] = {}
        self._steps: dict[str, int] = {}
        """By tensor: how many elements lie between one sample and the next in memory."""

    def _numbers(self, sizes: Sequence[Size], tensor: str) -> list[int]:
        numbers = [evaluate(size, self._values) for size in sizes]
        if None in numbers:
            raise self.refusal(f'the size of "{tensor}" depends on data')
        return [number or 0 for number in numbers]

    def _sizes(self, tensor: str) -> list[int]:
        return self._numbers(self._metas[tensor].sizes, tensor)

    def _strides(self, tensor: str) -> list[int]:
        return self._numbers(self._metas[tensor].strides, tensor) or _contiguous(self._sizes(tensor))

    def refusal(self, cause: str, call: Call | None = None) -> InputError:
        node = f'"{call.name}" ({call.signature.type}) ' if call else ""
        return InputError(f"the batch of {self._batch} cannot be changed, since {node}{cause}; {_WAY_ON}")

    def follow(self) -> None:
        """The earliest call goes first, so that only what the batch does not reach is made to match it."""
        for name, role, meta in self._outline.sources:
            if role == "input" and meta.sizes:
                self._mark(name, Place(0))
        while self._pending:
            call = self._outline.calls[heappop(self._pending)]
            read = [tensor for tensor in call.inputs if tensor in self._places]
            for tensor in read:
                self._spread(call, tensor)
            for tensor in call.outputs:
                if tensor in self._places and not self._is_explained(call, tensor):
                    raise self.refusal("makes a tensor for exactly that many samples", call)

    def _mark(self, tensor: str, place: Place) -> None:
        self._places[tensor] = place
        for number in self._touching[tensor]:
            heappush(self._pending, number)

    def _spread(self, call: Call, tensor: str) -> None:
        links = self._links(call, tensor, self._places[tensor])
        if links is None:
            known = call.signature.type in _RESHAPES or axes_of(call.signature)
            raise self.refusal("mixes or picks samples" if known else "is not known to keep it", call)
        self._join(call, links)

    def _join(self, call: Call, links: Sequence[_Link]) -> None:
        for link in links:
            if known := self._places.get(link.tensor):
                if known.axis != link.place.axis:
                    raise self.refusal("mixes samples", call)
            elif not link.optional or self._can_grow(link):
                if link.tensor not in self._maker:
                    raise self.refusal(f'needs "{link.tensor}" to be as large as the batch', call)
                self._mark(link.tensor, link.place)

    def _is_explained(self, call: Call, result: str) -> bool:
        """Whether its inputs have the batch that its result has, or can be given it."""
        if any(tensor in self._places for tensor in self._read_by(call)):
            return True
        links, axes = self._links(call, result, self._places[result]), axes_of(call.signature)
        if links is not None and axes and axes.makes:
            self._join(call, [link for link in links if not link.optional])
            return True
        self._join(call, links or ())
        return any(tensor in self._places for tensor in self._read_by(call))

    def _read_by(self, call: Call) -> list[str]:
        axes = axes_of(call.signature)
        labelled = axes.inputs if axes else ()
        return [tensor for at, tensor in enumerate(call.inputs) if None not in labelled[at : at + 1]]

    def _can_grow(self, link: _Link, depth: int = 0) -> bool:
        """Whether the axis goes back to a call that states its extent, as `expand(batch, -1)` does."""
        call = self._maker.get(link.tensor)
        if call and link not in self._growing and depth < 200:
            axes, stated = axes_of(call.signature), dict(call.signature.attributes).get("size")
            if axes and axes.makes:
                grows = self._sizes(link.tensor)[link.place.axis] == 1
                grows = grows and (not stated or stated[link.place.axis] != -1)
            else:
                links = self._links(call, link.tensor, link.place) or ()
                read = {each: self._can_grow(each, depth + 1) for each in links if each.tensor in call.inputs}
                grows = any(read.values()) and all(can or each.optional for each, can in read.items())
            self._growing[link] = grows
        return self._growing.get(link, False)

    def _links(self, call: Call, tensor: str, place: Place) -> list[_Link] | None:
        """Where the call's other tensors have the batch, if this one has it there. None if it is lost."""
        if call.signature.domain == ATEN and call.signature.type in _RESHAPES:
            ends = (call.inputs[0], call.outputs[0], *call.inputs[1:])
            found = [(end, self._reshaped(call, tensor, place, end)) for end in ends if end != tensor]
            links = [_Link(end, there) for end, there in found if there]
            return links if len(links) == len(found) else None
        axes = axes_of(call.signature)
        return self._labelled(call, axes, tensor, place) if axes else None

    def _labelled(self, call: Call, axes: Axes, tensor: str, place: Place) -> list[_Link] | None:
        inputs = [
            (name, axes.inputs[at] if at < len(axes.inputs) else ()) for at, name in enumerate(call.inputs)
        ]
        tensors = [*inputs, *zip(call.outputs, axes.outputs, strict=False)]
        own = [labels for name, labels in tensors if name == tensor and labels is not None]
        if not own and tensor in call.inputs:
            return []
        found = {labels[place.axis] if place.axis < len(labels) else None for labels in own}
        if len(found) != 1 or (label := found.pop()) is None or not any(label in out for out in axes.outputs):
            return None
        extent, links = self._sizes(tensor)[place.axis], []
        for at, (name, labels) in enumerate(tensors):
            for axis in (axis for axis, each in enumerate(labels or ()) if each == label and name != tensor):
                size, stretches = self._sizes(name)[axis], at < len(inputs) and at in axes.broadcast
                if size == extent:
                    links.append(_Link(name, place._replace(axis=axis), stretches and size == 1))
                elif not stretches or (size != 1 and not axes.makes):
                    return None
        return links

    def _reshaped(self, call: Call, tensor: str, place: Place, other: str) -> Place | None:
        before, after = self._sizes(tensor), self._sizes(other)
        attributes, among = dict(call.signature.attributes), None
        if call.signature.type in ("flatten", "unflatten"):  # these say which axes they change
            rank, grown = len(self._sizes(call.inputs[0])), len(after) - len(before)
            first = attributes.get("start_dim", attributes.get("dim", 0)) % max(rank, 1)
            among = range(first, first + max(grown, 0) + 1)
            if not first <= place.axis <= first + max(-grown, 0):
                among = range(kept := place.axis + grown * (place.axis > first), kept + 1)
        stated = attributes.get("size", attributes.get("shape", ())) if other in call.outputs else ()
        return reshaped(place, self._batch, before, after, stated, among)

    def opened(self) -> Outline:
        metas: dict[str, Meta] = {}
        for name, _, meta in self._outline.sources:
            if name in self._places:
                self._steps[name] = self._own_step(name)
            metas[name] = self._open(name) if name in self._places else meta
        calls = list(self._open_calls(metas))
        sources = [source._replace(meta=metas[source.name]) for source in self._outline.sources]
        return self._outline._replace(sources=sources, calls=calls)

    def _open_calls(self, metas: dict[str, Meta]) -> Iterator[Call]:
        maker = OpMaker({**self._values, BATCH: 2 * self._batch})
        for call in self._outline.calls:
            signature = call.signature
            if not any(tensor in self._places for tensor in (*call.inputs, *call.outputs)):
                metas.update(zip(call.outputs, signature.outputs, strict=True))
                yield call
                continue
            attributes = tuple(entry for entry in signature.attributes if entry[0] not in _STATED_SIZES)
            signature = signature._replace(
                inputs=tuple(map(metas.__getitem__, call.inputs)), attributes=attributes
            )
            made = [self._open(name, strided=False) for name in call.outputs]
            signature, shares = self._as_run(signature._replace(outputs=tuple(made)), maker)
            for at, name in enumerate(call.outputs):
                if name not in self._places:
                    metas[name] = self._metas[name]
                    continue
                if shares:
                    self._steps[name] = self._steps.get(call.inputs[at if signature.domain == OWN else 0], 0)
                else:
                    if signature.type in _RESHAPES:  # it may have been a view of a single sample
                        self._metas[name] = self._metas[name]._replace(strides=())
                    self._steps[name] = self._own_step(name, call)
                metas[name] = self._open(name)
            yield call._replace(
                signature=signature._replace(outputs=tuple(map(metas.__getitem__, call.outputs)))
            )

    def _as_run(self, signature: Signature, maker: OpMaker) -> tuple[Signature, bool]:
        """The call on several samples, and whether it then shares the memory of its input."""
        if not may_view(signature):
            return signature, writes_in_place(signature) or signature.domain == OWN
        # An export leaves out a `contiguous` that a single sample does not need, and its view would fail.
        if self._batch == 1 and signature.type in _VIEWS:
            reshape = signature._replace(type="reshape")
            if not isinstance(maker.op(reshape).work, View):
                return reshape, False
        return signature, isinstance(maker.op(signature).work, View)

    def _own_step(self, tensor: str, call: Call | None = None) -> int:
        """Of a tensor with memory of its own. The stride of an axis of extent 1 tells nothing."""
        (axis, inner), sizes = self._places[tensor], self._sizes(tensor)
        if sizes[axis] > 1:
            return self._strides(tensor)[axis] * inner
        for like in call.inputs if call and keeps_layout(call.signature) else ():
            if self._steps.get(like) and self._sizes(like) == sizes:
                within = zip(sizes, self._strides(like), strict=True)
                return prod(size for size, stride in within if stride < self._steps[like])
        return prod(sizes[axis:])

    def _open(self, tensor: str, *, strided: bool = True) -> Meta:
        if tensor not in self._places:
            return self._metas[tensor]
        axis, extents = self._places[tensor].axis, self._sizes(tensor)
        sizes = tuple(self._scaled(size) if at == axis else size for at, size in enumerate(extents))
        if not strided:
            return Meta(self._metas[tensor].dtype, sizes)
        step = self._steps[tensor]
        strides = [
            self._scaled(each) if each >= step * self._batch > 0 else each for each in self._strides(tensor)
        ]
        strides[axis] = step // self._places[tensor].inner
        return Meta(self._metas[tensor].dtype, sizes, tuple(strides))

    def _scaled(self, size: int) -> Size:
        return f"{size // self._batch}*{BATCH}"


def _contiguous(sizes: Sequence[int]) -> list[int]:
    return [max(prod(sizes[axis + 1 :]), 1) for axis in range(len(sizes))]
