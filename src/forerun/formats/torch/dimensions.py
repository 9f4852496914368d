"""Give numbers to the symbols of an exported program, which keeps none of the names that its author chose."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

from forerun.errors import InputError, suggest
from forerun.formats import messages
from forerun.formats.messages import check_extents, flag, matches_shape, shape_flag
from forerun.formats.sizes import Size, evaluate, symbols_in
from forerun.formats.torch.outline import Meta
from forerun.formats.torch.parse import ExportedProgram
from forerun.formats.torch.storage import ENTRIES
from forerun.graph.workload import Bindings

_FIXED = (
    "; the program was exported with fixed shapes. To make them dynamic, predict "
    'torch.export.export(module, inputs, dynamic_shapes=({0: torch.export.Dim("batch")},))'
)


class Dimensions:
    """A symbol such as s27 is also `INPUT.AXIS`, and `batch` or `seq` where that is beyond doubt."""

    def __init__(self, program: ExportedProgram, bindings: Bindings) -> None:
        self._program, self._bindings, outline = program, bindings, program.outline
        self._inputs = {name: meta for name, role, meta in outline.sources if role == "input"}
        made = (zip(call.outputs, call.signature.outputs, strict=True) for call in outline.calls)
        self._made = {tensor: meta for pairs in made for tensor, meta in pairs}
        self._sizes = self._named_sizes()
        self.values: dict[str, int] = {}
        self.warnings: list[str] = []

        given = []
        for name, value in bindings.dims.items():
            if name.endswith(ENTRIES):
                continue
            if name not in self._sizes:
                known = suggest(name, self._sizes) or _FIXED
                raise messages.unknown_dimension(name, known)
            given.append((self._sizes[name], value, flag("dim", name, value)))
        for tensor, shape in bindings.shapes.items():
            given += self._given_by_shape(tensor, shape)
        for size, value, how in sorted(given, key=lambda entry: len(symbols_in(entry[0]))):
            self._learn(size, value, how)

    def _named_sizes(self) -> dict[str, Size]:
        by_axis = {
            f"{tensor}.{axis}": size
            for tensor, meta in self._inputs.items()
            for axis, size in enumerate(meta.sizes)
            if symbols_in(size)
        }
        leading = [size for name, size in by_axis.items() if name.endswith(".0")]
        others = [(name, size) for name, size in by_axis.items() if size not in leading[:1]]
        named: dict[str, Size] = {"batch": leading[0]} if leading else {}
        if len({size for _, size in others}) == 1 and others[0][0].endswith(".1"):
            named["seq"] = others[0][1]
        metas = (*self._inputs.values(), *self._made.values())
        sizes = dict.fromkeys(size for meta in metas for size in meta.sizes)
        return named | by_axis | {symbol: symbol for size in sizes for symbol in symbols_in(size)}

    def _name(self, symbol: str) -> str:
        return next(name for name, size in self._sizes.items() if symbols_in(size) == (symbol,))

    def _described(self, meta: Meta) -> str:
        def name(size: Size) -> str:
            return next((name for name, named in self._sizes.items() if named == size), "?")

        return f"[{', '.join(name(size) if isinstance(size, str) else str(size) for size in meta.sizes)}]"

    def _given_by_shape(self, tensor: str, shape: Sequence[int]) -> list[tuple[Size, int, str]]:
        tensors = self._inputs | self._made
        if tensor not in tensors:
            raise messages.unknown_tensor(tensor, tensors)
        how, meta = shape_flag(tensor, tuple(shape)), tensors[tensor]
        if not matches_shape(shape, meta.sizes):
            raise InputError(messages.contradiction(tensor, shape, self._described(meta)))
        return [(size, extent, how) for size, extent in zip(meta.sizes, shape, strict=True)]

    def _open(self, *sizes: Size) -> list[str]:
        return [symbol for size in sizes for symbol in symbols_in(size) if symbol not in self.values]

    def _learn(self, size: Size, value: int, how: str) -> None:
        """A derived dimension, such as 2 × s + 1, grows with its symbol, so halving finds that."""
        check_extents(how, [value])
        open_ = self._open(size)
        if len(open_) > 1:
            raise InputError(f"{how} leaves {' and '.join(map(self._name, open_))} open; give one with --dim")
        for symbol in open_:
            self.values[symbol] = bisect_left(
                range(2**63 - 1), value, key=lambda guess: evaluate(size, self.values | {symbol: guess}) or 0
            )
        if (found := evaluate(size, self.values)) != value:
            cause = f"{'the nearest size that it takes is' if open_ else 'other flags make that'} {found}"
            raise InputError(f"{how} contradicts the model: {cause}")

    def complete(self) -> Mapping[str, int]:
        """Take a leading dimension as 1, refuse any other open input, and check the program's limits."""
        if not self._bindings.unknown_as_one:
            for meta in self._inputs.values():
                for symbol in self._open(*meta.sizes[:1]):
                    self.values[symbol] = least = max(1, self._range(symbol)[0])
                    name = self._name(symbol)
                    taken = evaluate(self._sizes[name], self.values) or least
                    self.warnings.append(messages.taken_as(name, taken))
            self._refuse_open_inputs()
        self._check_limits()
        self._warn_of_data()
        return self.values

    def _refuse_open_inputs(self) -> None:
        open_ = {
            tensor: symbols for tensor, meta in self._inputs.items() if (symbols := self._open(*meta.sizes))
        }
        if open_:
            flags = (flag("dim", self._name(symbol), "N") for symbols in open_.values() for symbol in symbols)
            raise messages.open_inputs(list(open_), self._described(self._inputs[next(iter(open_))]), flags)

    def _range(self, symbol: str) -> tuple[int, int | None]:
        """Export reasons as if sizes were at least 2, and then lets 0 and 1 in all the same."""
        low, high = self._program.ranges.get(symbol, (None, None))
        return 0 if low is None or low <= 2 else low, high

    def _check_limits(self) -> None:
        for symbol, value in self.values.items():
            low, high = self._range(symbol)
            if value < low or (high is not None and value > high):
                name = self._name(symbol)
                word, limit = ("least", low) if value < low else ("most", high or 0)
                given, limit = (evaluate(self._sizes[name], {symbol: n}) or 0 for n in (value, limit))
                raise InputError(f'dimension "{name}" is {given}, but was exported to be at {word} {limit}')
        for condition, message in self._program.assertions:
            if evaluate(condition, self.values) == 0:
                raise InputError(f"the program does not take these dimensions: {message}")

    def _warn_of_data(self) -> None:
        seen = {symbol for meta in self._inputs.values() for symbol in self._open(*meta.sizes)}
        tensors = []
        for tensor, meta in self._made.items():
            if fresh := set(self._open(*meta.sizes)) - seen:
                seen |= fresh
                shape = tuple(evaluate(size, self.values) for size in meta.sizes)
                tensors.append((tensor, shape, "depends on data"))
        self.warnings += messages.open_sizes(tensors)
