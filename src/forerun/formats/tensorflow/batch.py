"""Another batch for a graph that fixes one.

The graph is walked once with a batch that is a prime which divides nothing in it, so that an extent has the
batch just if it is a multiple of that prime. Any other batch is then put in its place, op by op.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from math import isqrt, prod
from typing import NamedTuple

import numpy as np

from forerun.errors import InputError
from forerun.formats.batch_axis import Place, reshaped
from forerun.formats.tensorflow import kinds
from forerun.formats.tensorflow.facts import Fact, Facts
from forerun.formats.tensorflow.inference import Inference
from forerun.formats.tensorflow.kinds import Kind
from forerun.formats.tensorflow.rules.sources import declared_shape
from forerun.graph.op import Op
from forerun.graph.registry import work_rule
from forerun.graph.tensor import TensorSpec
from forerun.graph.work import Unknown
from forerun.graph.workload import Workload

_WAY_ON = "export it with a dynamic batch, as in tf.TensorSpec([None, ...])"
_BACK_TO_AN_IMAGE = ("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
_MAKERS = ("Tile", "BroadcastTo", "Fill", "Random", "StatelessRandom", "TruncatedNormal")
_DESCRIBING = kinds.DESCRIBING | {"TensorListLength", "TensorListElementShape", "TensorArraySizeV3"}
_GUESSES: Sequence[Callable[[Kind], bool]] = (
    lambda kind: False,
    lambda kind: kind.type.startswith(_MAKERS),
    # TensorFlow writes a few zeros, such as the first state of a recurrent layer, as a literal.
    lambda kind: kind.type.startswith(_MAKERS) or (kind.uniform and len(kind.outputs[0].dims) == 2),
)
"""Which constants with as many rows as the batch grow with it. The first guess that fits the graph holds."""


class OpenBatch(NamedTuple):
    """A workload in which the batch is `prime`."""

    workload: Workload
    prime: int

    def at(self, batch: int) -> Workload:
        graph = self.workload.graph
        return self.workload.with_graph(graph.with_ops([self._op_at(op, batch) for op in graph.ops]))

    def _op_at(self, op: Op, batch: int) -> Op:
        def spec_at(spec: TensorSpec) -> TensorSpec:
            return replace(spec, shape=spec.shape and _scaled(spec.shape, self.prime, batch))

        inputs, outputs = tuple(spec and spec_at(spec) for spec in op.inputs), tuple(map(spec_at, op.outputs))
        if (inputs, outputs) == (op.inputs, op.outputs):
            return op
        values = {
            position: np.array(_scaled(value.ravel().tolist(), self.prime, batch)).reshape(value.shape)
            for position, value in op.values.items()
            if value.dtype.kind == "i"
        }
        op = replace(op, inputs=inputs, outputs=outputs, values={**op.values, **values})
        if op.implicit or not op.inputs or isinstance(op.work, Unknown):
            return op
        return replace(op, work=work_rule.apply(op) or op.work)


def _scaled(extents: Iterable[int | None], old: int, new: int) -> tuple[int | None, ...]:
    return tuple(extent // old * new if extent and not extent % old else extent for extent in extents)


def fixed_batch(placeholders: Iterable[Op]) -> int | None:
    """The first dimension that they all declare, scalars aside."""
    shapes = (declared_shape(op.attributes) for op in placeholders)
    leading = {shape and shape[0] for shape in shapes if shape != ()}
    return (leading.pop() or None) if len(leading) == 1 else None


def check_own_batch(workload: Workload) -> None:
    """Refuses a workload whose batch was changed, as TensorFlow would run the file's."""
    for op in workload.graph.ops:
        fixed = op.type in kinds.PLACEHOLDERS and fixed_batch([op])
        if fixed and op.outputs[0].dims[:1] != (fixed,):
            raise InputError(f"{workload.name} runs only with a batch of {fixed}; to run another, {_WAY_ON}")


def with_open_batch(
    fixed: Workload, batch: int, bind: Callable[[int, Callable[..., Inference]], Workload]
) -> OpenBatch:
    """`bind` walks the model again, with a batch and an inference of that kind."""
    numbers = {extent for op in fixed.graph.ops for spec in op.outputs for extent in spec.dims}
    for value in (value for op in fixed.graph.ops for value in op.values.values() if value.dtype.kind == "i"):
        numbers.update(value.ravel().tolist())
    primes = (n for n in count(101, 2) if all(n % factor for factor in range(3, isqrt(n) + 1)))
    prime = next(n for n in primes if all(number % n for number in numbers if number))
    cause = ""
    for grows in _GUESSES:
        try:
            found = bind(prime, partial(_AtPrime, batch, prime, grows))
        except InputError as error:
            cause = re.sub(r"\b[1-9]\d+\b", partial(_in_batches, prime), str(error))
            continue
        same = np.array_equal(found.graph.repeats, fixed.graph.repeats) and found.notes == fixed.notes
        if same and len(found.warnings) == len(fixed.warnings):
            return OpenBatch(replace(found, warnings=fixed.warnings, model=None), prime)
        cause = "its loops or branches depend on the batch"
    raise InputError(f"the batch of {batch} cannot be changed ({cause}); {_WAY_ON}")


def _in_batches(prime: int, number: re.Match[str]) -> str:
    batches, rest = divmod(int(number[0]), prime)
    return number[0] if rest else "batch" if batches == 1 else f"{batches}×batch"


class _AtPrime(Inference):
    def __init__(self, batch: int, prime: int, grows: Callable[[Kind], bool], **options: bool) -> None:
        super().__init__(**options)
        self._batch, self._prime, self._grows = batch, prime, grows
        self._inner: dict[int, int] = {}
        """By the extent of an axis that a reshape merged the batch into."""

    def _axes(self, shape: Sequence[int | None] | None) -> list[int]:
        return [axis for axis, extent in enumerate(shape or ()) if extent and not extent % self._prime]

    def _has_batch(self, fact: Fact) -> bool:
        return any(self._axes(each.spec.shape) for each in (fact, *fact.held))

    def _outputs(self, kind: Kind, inputs: Facts) -> list[Fact]:
        batched = any(map(self._has_batch, inputs))
        if batched and kind.type == "Reshape":
            inputs = [inputs[0], self._target(*inputs)]
        elif batched and kind.type in _BACK_TO_AN_IMAGE and (sizes := inputs[0].whole_value) is not None:
            sizes = np.array([inputs[2].spec.dims[0], *sizes[1:]], sizes.dtype)
            inputs = [replace(inputs[0], value=sizes), *inputs[1:]]
        elif batched and kind.type == "EnsureShape":
            return [inputs[0]]
        outputs = super()._outputs(kind, inputs)
        if not batched and outputs and (shape := outputs[0].spec.shape) and shape[0] == self._batch:
            is_free = len(shape) > 1 and not self._axes(shape)
            if kind.type in kinds.PLACEHOLDERS or (is_free and self._grows(kind)):
                spec = replace(outputs[0].spec, shape=(self._prime, *shape[1:]))
                return [Fact(spec, constant=outputs[0].constant)]
        if batched and outputs and kind.type not in _DESCRIBING:
            is_squared = outputs[0].spec.size and not outputs[0].spec.size % self._prime**2
            if is_squared or not any(map(self._has_batch, outputs)):
                raise InputError(f"{kind.type} mixes or picks samples, or its result has no known size")
        return outputs

    def _target(self, tensor: Fact, target: Fact) -> Fact:
        """A literal target is meant for the file's batch, even if it has a -1."""
        stated, axes = target.whole_value, self._axes(tensor.spec.shape)
        if stated is None or not tensor.spec.known or self._axes(wanted := stated.ravel().tolist()):
            return target
        before = [extent or 0 for extent in _scaled(tensor.spec.dims, self._prime, self._batch)]
        rest = prod(extent for extent in wanted if extent != -1) or 1
        after = [prod(before) // rest if extent == -1 else extent for extent in wanted]
        merged = tensor.spec.dims[axes[0]]
        place = Place(axes[0], self._inner.get(merged, merged // self._prime))
        if not (moved := reshaped(place, self._batch, before, after, wanted)):
            raise InputError("Reshape mixes samples")
        after[moved.axis] = after[moved.axis] // self._batch * self._prime
        self._inner[after[moved.axis]] = moved.inner
        return replace(target, value=np.array(after, np.int64))
