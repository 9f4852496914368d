"""Give numbers to the dimensions that a graph's placeholders leave open."""

from collections.abc import Mapping

from forerun.compiled import Flags
from forerun.errors import InputError, suggest
from forerun.formats import messages
from forerun.formats.flags import check_extents, flag, shape_flag
from forerun.formats.tensorflow import kinds
from forerun.formats.tensorflow.body import Body
from forerun.formats.tensorflow.shapes.sources import declared_shape
from forerun.graph.graph import Port
from forerun.graph.tensor import BITS, Shape, TensorSpec
from forerun.graph.workload import Bindings

BATCH = "batch"
"""TensorFlow's dimensions have no names. This one stands for the first of every input, where it is open."""


def bind_inputs(
    body: Body,
    bindings: Bindings,
    given: Mapping[int, Shape],
    labels: Mapping[str, str],
    needed: Flags,
    helpful: Flags,
) -> tuple[dict[Port, Shape | None], list[str]]:
    """The shapes that are settled here, and warnings. Inputs that are `needed` must be complete.

    `given` is by node, and `labels` has the names by which the user knows some inputs.
    """
    for name, extent in bindings.dims.items():
        if name != BATCH:
            hint = (
                suggest(name, [BATCH], or_list=False)
                or f'; TensorFlow has only "{BATCH}", and --shape for others'
            )
            raise messages.unknown_dimension(name, hint)
        check_extents(flag("dim", name, extent), [extent])
    declared = {
        node: declared_shape(body.kind_at(node).attributes) for node in body.of_types(kinds.PLACEHOLDERS)
    }
    batched = [node for node, shape in declared.items() if shape and shape[0] is None]
    implied = {node: given[node][0] for node in batched if given.get(node)}
    batch, warnings = bindings.dims.get(BATCH), []
    for node, leading in implied.items():
        if batch is not None and leading != batch:
            stated = shape_flag(labels.get(body.names[node], body.names[node]), given[node])
            raise InputError(f"{stated} contradicts {flag('dim', BATCH, batch)}")
    if batch is None and len(set(implied.values())) == 1:
        batch = next(iter(implied.values()))
    elif batch is not None and not batched:
        warnings.append(f"{flag('dim', BATCH, batch)} has no effect, as no input's first dimension is open")
    if batch is None and not bindings.unknown_as_one:
        batch, batched = 1, [node for node in batched if helpful[node] and node not in given]
        if batched:
            warnings.append(messages.taken_as(BATCH, 1))
    shapes: dict[int, Shape] = {
        node: (batch, *(declared[node] or ())[1:]) for node in batched if batch is not None
    }
    shapes |= given

    incomplete = {}
    for node, shape in (declared | shapes).items():
        if needed[node] and (shape is None or None in shape) and BITS[dtype := body.kind_at(node).dtypes[0]]:
            incomplete[labels.get(body.names[node], body.names[node])] = TensorSpec(shape, dtype)
    if incomplete and not bindings.unknown_as_one:
        flags = (shape_flag(name, spec.shape) for name, spec in incomplete.items())
        raise messages.open_inputs(list(incomplete), next(iter(incomplete.values())), flags)
    if incomplete:
        warnings.append(messages.counted_as_one(incomplete))
    return {Port(node, 0): shape for node, shape in shapes.items()}, warnings
