"""Another batch for a file that fixes one.

The graph is walked at both batches side by side. Where a literal shape holds the file's batch it is
rewritten, and every tensor must then grow with the batch along one axis, or not at all.
"""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import NamedTuple

from forerun.errors import InputError
from forerun.formats.messages import flag
from forerun.formats.onnx.control import ControlWalk
from forerun.formats.onnx.outline import Outline, Step

BATCH = "batch"

# The input that spells out the shape of the output.
_SHAPE_INPUT = {"Reshape": 1, "Expand": 1, "Resize": 3, "ConstantOfShape": 0}
_INITIAL_STATES = {"RNN": slice(5, 6), "GRU": slice(5, 6), "LSTM": slice(5, 7)}

Dims = tuple[int, ...]
Targets = Mapping[str, tuple[int, Dims]]
"""By the name of a node: the position of an input that spells out a shape, and what it is to hold."""


class Rebatch(NamedTuple):
    old: int
    new: int
    targets: Targets

    @property
    def note(self) -> str:
        rewritten = f", with the literal shapes of {len(self.targets):,} of its nodes rewritten"
        return f"the file has a batch of {self.old:,}; this prediction is for {self.new:,}" + (
            rewritten if self.targets else ""
        )


def fixed_batch(outline: Outline) -> int | None:
    """The first dimension of all inputs but scalars, if it is one number and none is named the batch."""
    shapes = [each.shape if (each := outline.declared.get(name)) else None for name in outline.main.inputs]
    firsts = {shape[0] if shape else None for shape in shapes if shape != ()}
    first = firsts.pop() if len(firsts) == 1 else None
    return first if isinstance(first, int) and first and not any(BATCH in (s or ()) for s in shapes) else None


class Rebatcher:
    """`start` gives a walk that has its inputs at some batch. Only `editable` steps may be rewritten."""

    def __init__(
        self, old: int, new: int, start: Callable[[int], ControlWalk], editable: Sequence[Step]
    ) -> None:
        self._old, self._new, self._before, self._after = old, new, start(old), start(new)
        self._editable = {step.outputs[0]: step for step in editable if step.standard_type in _SHAPE_INPUT}
        self._outer: dict[str, int] = {}
        """What stands before the batch within a tensor's axis, as the length does in length × batch."""

    def run(self, steps: Sequence[Step], outputs: Sequence[str]) -> Rebatch:
        for step in steps:
            self._before.take(step)
            try:
                self._take(step)
            except InputError as error:
                cause = str(error).removeprefix(f'node "{step.name}": ')
                raise self._refusal(f'{step.type} node "{step.name}" fixes it ({cause})') from None
        if all(self._before.facts[t].spec.known and self._axis(t) is None for t in outputs):
            raise self._refusal("no output grows with it")
        return Rebatch(self._old, self._new, self._after.targets)

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"{flag('dim', BATCH, self._new)}: the file has a batch of {self._old}, and {cause}; export "
            "the model at that batch, or with a dynamic one"
        )

    def _dims(self, tensor: str) -> Dims:
        return self._before.facts[tensor].spec.dims

    def _axis(self, tensor: str) -> int | None:
        """The one that grows with the batch."""
        old, new = self._before.facts[tensor].spec, self._after.facts[tensor].spec
        if old == new or not old.known or not new.known:
            return None
        for axis in range(len(old.dims)):
            if new.dims == self._grown(old.dims, axis):
                return axis
        raise InputError(f"{old} would become {new}")

    def _grown(self, dims: Dims, axis: int) -> Dims | None:
        if dims[axis] % self._old:
            return None
        return (*dims[:axis], dims[axis] // self._old * self._new, *dims[axis + 1 :])

    def _take(self, step: Step) -> None:
        axes = {tensor: axis for tensor in step.reads if (axis := self._axis(tensor)) is not None}
        data = step.inputs[0] if step.inputs else ""
        if data in axes and self._has_literal_shape(step):
            result, axis = self._dims(step.outputs[0]), axes[data]
            if step.type == "Reshape":
                axis = _reshaped_axis(self._dims(data), axis, self._outer.get(data, 1), result, self._old)
            elif step.type == "Expand":
                axis += len(result) - len(self._dims(data))
            self._rewrite(step, axis)
        for state in filter(None, step.inputs[_INITIAL_STATES.get(step.standard_type, slice(0))]):
            if data in axes and state not in axes and not self._spread(state, axes[data]):
                raise InputError(f'its initial state "{state}" is stored for one batch')
        try:
            self._after.take(step)
        except InputError:
            # A literal that was spread over the file's batch, such as a class token or a mask, meets it here.
            from_end = min((axis - len(self._dims(tensor)) for tensor, axis in axes.items()), default=0)
            if not any([self._spread(tensor, from_end) for tensor in step.reads if tensor not in axes]):  # noqa: C419
                raise
            self._after.take(step)
        self._follow(step, axes)

    def _has_literal_shape(self, step: Step) -> bool:
        if not step.outputs or step.outputs[0] not in self._editable:
            return False
        shape = step.inputs[_SHAPE_INPUT[step.type] :][:1]
        facts = [walk.facts[tensor] for tensor in filter(None, shape) for walk in (self._before, self._after)]
        return bool(facts) and facts[0].key == facts[1].key and self._before.facts[step.outputs[0]].spec.known

    def _spread(self, tensor: str, axis: int) -> bool:
        """Have an Expand or a ConstantOfShape make this tensor for the new batch, if one makes it."""
        step, dims = self._editable.get(tensor), self._dims(tensor)
        if not step or step.type not in ("Expand", "ConstantOfShape") or dims[axis:][:1] != (self._old,):
            return False
        self._rewrite(step, max(axis + len(dims), 0) if axis < 0 else axis)
        self._after.take(step)
        return True

    def _rewrite(self, step: Step, axis: int) -> None:
        dims = self._grown(self._dims(step.outputs[0]), axis)
        if dims is None:
            raise InputError("no axis of its output holds the batch")
        position = _SHAPE_INPUT[step.type]
        literal = self._before.facts[step.inputs[position]].whole_value
        if step.type == "Reshape" and literal is not None and literal[axis] == -1:
            return
        self._after.targets[step.name] = (
            position,
            tuple(dims[i] for i in step.attributes.get("axes", range(len(dims)))),
        )

    def _follow(self, step: Step, axes: Mapping[str, int]) -> None:
        """Check that the batch goes on, and note where it stands."""
        grown = {t: axis for t in filter(None, step.outputs) if (axis := self._axis(t)) is not None}
        is_known = all(self._before.facts[t].spec.known for t in step.outputs)
        if (
            axes
            and not grown
            and is_known
            and step.type not in ("Shape", "Size", "SequenceLength", "CastLike")
        ):
            raise InputError("its output does not grow with the batch")
        for tensor, axis in grown.items():
            dims = self._dims(tensor)
            for source, own in axes.items():
                outer = self._outer.get(source, 1)
                if step.type in ("Reshape", "Flatten"):
                    self._outer[tensor] = (
                        prod(self._dims(source)[:own]) * outer // (prod(dims[:axis]) or 1) or 1
                    )
                elif self._dims(source)[own] == dims[axis]:
                    self._outer[tensor] = outer


def _reshaped_axis(source: Dims, axis: int, outer: int, result: Dims, batch: int) -> int:
    """The axis of the result into which the batch falls, going by the order of the elements."""
    before = prod(source[:axis]) * outer
    starts = [prod(result[:i]) for i in range(len(result) + 1)]
    fitting = [
        i
        for i in range(len(result))
        if starts[i] and not before % starts[i] and not starts[i + 1] % (before * batch)
    ]
    if not fitting:
        raise InputError("no axis of its output holds the batch")
    # A batch of 1 also fits between two axes. It joins the first, if the second is the last axis or
    # what followed the batch stays as it was.
    alone = [i for i in fitting if result[i] == batch]
    keeps_rest = source[axis] == outer * batch and source[axis + 1 :] == result[fitting[0] + 1 :]
    joins_first = keeps_rest or fitting[-1] == len(result) - 1
    return alone[0] if alone else fitting[0] if joins_first else fitting[-1]
