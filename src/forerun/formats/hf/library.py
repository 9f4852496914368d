"""The traces of one configuration: found in the store where one holds, and made otherwise."""

import logging
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.errors import InputError, missing_extra
from forerun.formats.hf.checkpoint import without_storage
from forerun.formats.hf.setting import IMAGE_DIMS, Facts, Variant
from forerun.formats.hf.store import Store
from forerun.formats.sizes import evaluate
from forerun.formats.torch.ops import Template
from forerun.formats.torch.wiring import wire

if TYPE_CHECKING:
    from forerun.formats.hf.tracer import Tracer

# Sizes that equal nothing in a model, so that a trace at them takes no short cut.
_ORDINARY = {"batch": 11, "length": 23, "seq": 5, "source": 19}
_MOST_TRACES_AHEAD = 4
_SECONDS_AHEAD = 12
_LONGEST = 2**24
_LOOPS = (
    "the model's plain PyTorch code loops over tokens or chunks, which is slower than its dedicated "
    "kernels, and each length must be traced separately"
)


class TraceLibrary:
    def __init__(self, name: str, configuration: Mapping[str, Any]) -> None:
        self._name, self._configuration = name, without_storage(configuration)
        self._store = Store(self._configuration)

    def __reduce__(self) -> tuple[Any, ...]:
        """Traces are a cache, which each machine keeps for itself."""
        return type(self), (self._name, self._configuration)

    @cached_property
    def _tracer(self) -> "Tracer":
        if not (find_spec("torch") and find_spec("transformers")):
            raise missing_extra("tracing an hf: model", "torch")
        logging.getLogger("forerun").info("tracing %s; next time it is read from the cache", self._name)
        from forerun.formats.hf.tracer import Tracer

        return Tracer(self._name, self._configuration)

    @cached_property
    def facts(self) -> Facts:
        return self._store.facts(lambda: self._tracer.facts)

    def find(self, variant: Variant, symbols: Mapping[str, int]) -> Path | None:
        entries = self._store.entries.items()
        return next((path for path, e in entries if e.variant == variant and _holds(e.guards, symbols)), None)

    def template(self, variant: Variant, symbols: Mapping[str, int], engine: str) -> Template:
        for trace in (self._trace_ahead, self._trace):
            if not self.find(variant, symbols):
                trace(variant, symbols)
        if not (path := self.find(variant, symbols)):
            raise InputError(f"the trace of {self._name} is not valid at the sizes that it was made for")
        # A damaged file is forgotten, and traced again.
        return self._store.load(path, engine) or self.template(variant, symbols, engine)

    def _trace(self, variant: Variant, symbols: Mapping[str, int]) -> None:
        length = symbols.get("length", 1)
        for traced, guards, outlines in self._tracer.trace(variant, symbols):
            equations = [guard for guard in guards if guard.startswith("Eq(")]
            if length > 1 and not _holds(equations, {"seq": 1, **symbols, "length": length + 2**16}):
                outlines = {
                    e: each._replace(warnings=[*each.warnings, _LOOPS]) for e, each in outlines.items()
                }
            self._store.keep(traced, guards, {engine: wire(each) for engine, each in outlines.items()})

    def _trace_ahead(self, variant: Variant, asked: Mapping[str, int]) -> None:
        """Trace at ordinary sizes, then on each side of every length at which the code takes another way."""
        if variant == "first" and self.facts.generates:
            variant, asked = "next", {**asked, "seq": 1}
        ordinary = {
            name: size if name in IMAGE_DIMS or (name, size) == ("seq", 1) else _ORDINARY[name]
            for name, size in asked.items()
        }
        if self.find(variant, ordinary):
            return
        started = time.process_time()
        with suppress(InputError):  # if the sizes that were asked for fail too, that is reported
            for count in range(_MOST_TRACES_AHEAD):
                if count >= 2 and time.process_time() - started > _SECONDS_AHEAD:
                    return  # what is left are single lengths at the edge of a window
                sizes = (ordinary, *self._turning_points(variant, ordinary))
                if not (open_ := next((each for each in sizes if not self.find(variant, each)), None)):
                    return
                self._trace(variant, open_)

    def _turning_points(self, variant: Variant, ordinary: Mapping[str, int]) -> Iterator[dict[str, int]]:
        path = self.find(variant, ordinary)
        guards = [guard for guard in self._store.entries[path].guards if "length" in guard] if path else []
        if any(guard.startswith("Eq(") for guard in guards):  # no few traces could cover all lengths
            return
        numbers = {int(number) for guard in guards for number in re.findall(r"\d+", guard)}
        for length in sorted({number + step for number in numbers for step in (-1, 0, 1, 7)}, reverse=True):
            if 1 < length < (self.facts.context_limit or _LONGEST):
                yield {**ordinary, "length": length}


def _holds(guards: Sequence[str], symbols: Mapping[str, int]) -> bool:
    """torch reasons as if sizes were at least 2. A size of 1 makes the same calls, or saves a few copies."""
    raised = {name: max(size, 2) for name, size in symbols.items()}
    return all(evaluate(guard, symbols if guard.startswith("Eq(") else raised) for guard in guards)
