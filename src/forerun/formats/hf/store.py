"""Traces on disk. A file's first line says when it holds, and each further line is one engine's trace."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib import metadata
from typing import Any, NamedTuple

from forerun import __version__
from forerun.errors import InputError
from forerun.files import home, write_atomically
from forerun.formats.hf.setting import Facts
from forerun.formats.hf.traces import Trace
from forerun.formats.torch.outline import Call, Meta, Outline, Signature, Source

VERSION = 1
_DAMAGE = (OSError, ValueError, LookupError, TypeError)


class Entry(NamedTuple):
    name: str
    variant: str
    guards: Sequence[str]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def _installed_transformers() -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("transformers")
    return None


class Store:
    """Whatever is damaged, or was traced with another transformers than is installed, counts as absent."""

    def __init__(self, configuration: Mapping[str, Any]) -> None:
        self._folder = home() / "hf" / "traces" / _digest([VERSION, __version__, configuration])
        self._transformers = _installed_transformers()
        self._fresh: dict[str, Mapping[str, Trace]] = {}
        self._writable = True

    def _headers(self, pattern: str) -> Iterator[tuple[str, Any]]:
        for path in sorted(self._folder.glob(pattern)):
            with suppress(*_DAMAGE), path.open(encoding="utf-8") as lines:
                header = json.loads(lines.readline())
                if header["version"] == VERSION and self._transformers in (None, header["transformers"]):
                    yield path.name, header

    def _write(self, name: str, header: Mapping[str, Any], *lines: object) -> None:
        header = {"version": VERSION, "transformers": self._transformers, **header}
        text = "\n".join(json.dumps(line, separators=(",", ":")) for line in (header, *lines))
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self._folder / name, text)
        except (OSError, InputError) as error:
            if self._writable:
                logging.getLogger("forerun").warning("the trace cannot be kept for next time: %s", error)
            self._writable = False

    def facts(self) -> Facts | None:
        with suppress(*_DAMAGE):
            return next((Facts(**header["facts"]) for _, header in self._headers("facts.json")), None)
        return None

    def keep_facts(self, facts: Facts) -> None:
        self._write("facts.json", {"facts": facts._asdict()})

    @cached_property
    def entries(self) -> list[Entry]:
        with suppress(*_DAMAGE):
            return [Entry(name, h["variant"], h["guards"]) for name, h in self._headers("*.jsonl")]
        return []

    def keep(self, variant: str, guards: Sequence[str], traces: Mapping[str, Trace]) -> None:
        entry = Entry(f"{variant}-{_digest(guards)}.jsonl", variant, guards)
        if entry not in self.entries:
            self.entries.append(entry)
            self._fresh[entry.name] = traces
            header = {"variant": variant, "guards": guards, "engines": list(traces)}
            self._write(entry.name, header, *map(_encode, traces.values()))

    def load(self, entry: Entry, engine: str) -> Trace | None:
        if entry.name in self._fresh:
            return self._fresh[entry.name][engine]
        try:
            header, *lines = (self._folder / entry.name).read_text(encoding="utf-8").split("\n")
            return _decode(json.loads(lines[json.loads(header)["engines"].index(engine)]))
        except _DAMAGE:
            self.entries.remove(entry)
            return None


def _encode(trace: Trace) -> list[Any]:
    sources, calls, results = trace.outline
    numbers = {signature: n for n, signature in enumerate(dict.fromkeys(call.signature for call in calls))}
    rows = [(call.name, numbers[call.signature], *call[2:6]) for call in calls]
    return [list(numbers), sources, rows, results, *trace[1:]]


def _decode(encoded: Any) -> Trace:
    table, sources, rows, results, cache, gradients, head, warnings = encoded
    signatures = list(map(_signature, table))
    outline = Outline(
        [Source(name, role, _meta(meta)) for name, role, meta in sources],
        [
            Call(name, signatures[number], tuple(inputs), tuple(outputs), layer, group)
            for name, number, inputs, outputs, layer, group in rows
        ],
        tuple(results),
    )
    cache, gradients = ({name: _meta(meta) for name, meta in held.items()} for held in (cache, gradients))
    return Trace(outline, cache, gradients, head, warnings)


def _meta(encoded: Any) -> Meta:
    return Meta(encoded[0], tuple(encoded[1]), tuple(encoded[2]))


def _signature(encoded: Any) -> Signature:
    domain, op_type, operands, inputs, outputs, attributes, parts = encoded
    return Signature(
        domain,
        op_type,
        tuple(operands),
        tuple(map(_meta, inputs)),
        tuple(map(_meta, outputs)),
        tuple((name, tuple(value) if isinstance(value, list) else value) for name, value in attributes),
        tuple(map(_signature, parts)),
    )
