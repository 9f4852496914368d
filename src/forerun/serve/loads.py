"""The requests that a server gets: at a rate, from a number of clients, at once, or from a file."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from forerun.compiled import Floats, Indices, Int64s
from forerun.errors import InputError
from forerun.serve.batching import Texts

MOST_REQUESTS = 2_000_000
MOST_TOKENS = 2**22
_SECONDS, _FEWEST, _USUAL_MOST = 120, 1000, 50_000
_ROUNDS = 10

Lengths = int | str | tuple[int, int]


@dataclass(frozen=True, eq=False)
class Load:
    """Requests in the order of their arrival."""

    arrival_ns: Floats
    input_tokens: Indices
    output_tokens: Indices
    concurrency: int = 0
    """If not 0, so many are sent at once, and each of the others when one ends."""
    rate: float | None = None
    """Requests a second, if they come whether or not the server keeps up."""
    shared_tokens: Indices | None = None
    """How many of each prompt's first tokens other prompts may have too."""
    first_segment: Int64s | None = None
    segments: Int64s = field(default_factory=lambda: np.zeros(1, np.int64))
    """From each request's first on, the numbers of the pieces of text that those tokens are."""
    segment_tokens: int = MOST_TOKENS
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.input_tokens)

    @property
    def longest(self) -> int:
        return int((self.input_tokens + self.output_tokens).max())

    def take(self, chosen: slice | Int64s) -> "Load":
        return replace(
            self,
            arrival_ns=self.arrival_ns[chosen],
            input_tokens=self.input_tokens[chosen],
            output_tokens=self.output_tokens[chosen],
            shared_tokens=None if self.shared_tokens is None else self.shared_tokens[chosen],
            first_segment=None if self.first_segment is None else self.first_segment[chosen],
        )

    def share(self, replica: int, replicas: int) -> "Load":
        """The replicas take requests, and clients, in turn."""
        if not self.concurrency:
            return self.take(slice(replica, None, replicas))
        clients = np.arange(len(self)) % self.concurrency
        own = self.take(np.flatnonzero(clients % replicas == replica))
        return replace(own, concurrency=len(range(replica, self.concurrency, replicas)))

    def at_once(self, count: int) -> "Load":
        """Its first requests; and again, with nothing shared, if it has fewer."""
        own = self.take(np.arange(count) % len(self))
        shared = (
            None
            if own.shared_tokens is None
            else np.where(np.arange(count) < len(self), own.shared_tokens, 0)
        )
        if own.shared_tokens is not None and self.segment_tokens == MOST_TOKENS:
            shared = own.shared_tokens  # a prefix is used again and again in any case
        return replace(own, arrival_ns=np.zeros(count), concurrency=0, rate=None, shared_tokens=shared)

    def at_rate(self, rate: float, seed: int) -> "Load":
        """Its first requests. Those that had arrival times keep their rhythm."""
        own = self.take(np.arange(usual_count(rate)) % len(self)) if self.rate is None else self
        own = own.take(slice(_USUAL_MOST))
        arrival_ns = own.arrival_ns * self.rate / rate if self.rate else _poisson(rate, len(own), seed)
        return replace(own, arrival_ns=arrival_ns, concurrency=0, rate=rate)

    def texts(self, block_size: int, most_tokens: int) -> Texts:
        nothing = np.zeros(len(self), np.int64)
        shared = nothing if self.shared_tokens is None else self.shared_tokens
        # Where blocks do not divide the pieces, only the first piece lines up with them.
        shared = np.minimum(shared, self.segment_tokens) if self.segment_tokens % block_size else shared
        return Texts(
            self.input_tokens.astype(np.int32),
            np.minimum(self.input_tokens + self.output_tokens, most_tokens).astype(np.int32),
            (shared // block_size).astype(np.int32),
            np.ascontiguousarray(nothing if self.first_segment is None else self.first_segment),
            self.segments,
            max(self.segment_tokens // block_size, 1),
        )


def usual_count(rate: float) -> int:
    return min(max(round(rate * _SECONDS), _FEWEST), _USUAL_MOST)


def _poisson(rate: float, count: int, seed: int) -> Floats:
    """The gaps are scaled so that the rate is just the one that was asked for."""
    gaps = np.random.default_rng([seed, 0]).exponential(size=count)
    arrival_ns: Floats = (np.cumsum(gaps) - gaps[0]) * 1e9 / rate / gaps.mean()
    return arrival_ns


def bounds_of(flag: str, lengths: Lengths | None) -> tuple[int, int]:
    if lengths is None:
        raise InputError(
            f"the load needs {flag}, as in {flag} 1024 or {flag} 800-1200; or give --requests-file"
        )
    text = "-".join(map(str, lengths)) if isinstance(lengths, tuple) else str(lengths)
    if not (found := re.fullmatch(r"\s*(\d{1,12})\s*(?:(?:[-–]|\.\.)\s*(\d{1,12})\s*)?", text)):
        raise InputError(f'cannot read {flag} "{text}": write it like 1024, or 800-1200')
    low, high = int(found[1]), int(found[2] or found[1])
    if not 0 < low <= high <= MOST_TOKENS:
        raise InputError(f"{flag} {text} must be from 1 to {MOST_TOKENS:,}, with the smaller number first")
    return low, high


def check_count(flag: str, count: int | None) -> None:
    if count is not None and not 0 < count <= MOST_REQUESTS:
        raise InputError(f"{flag} must be from 1 to the limit of {MOST_REQUESTS:,}, not {count:,}")


def drawn_load(
    input_tokens: Lengths | None,
    output_tokens: Lengths | None,
    *,
    rate: float | None,
    concurrency: int | None,
    requests: int | None,
    prefix_tokens: int | None,
    seed: int,
) -> Load:
    """Without a rate or a concurrency, all requests come at once."""
    bounds = bounds_of("--input-tokens", input_tokens), bounds_of("--output-tokens", output_tokens)
    if not (rate or concurrency or requests) and rate is None:
        raise InputError(
            "say how requests arrive: --rate R per second, --concurrency N, or --requests N all at once"
        )
    count = requests or (usual_count(rate) if rate else min(_ROUNDS * (concurrency or 1), MOST_REQUESTS))
    inputs, outputs = (
        np.random.default_rng([seed, stream]).integers(low, high, count, np.int32, endpoint=True)
        for stream, (low, high) in enumerate(bounds, 1)
    )
    load = Load(np.zeros(count), inputs, outputs, min(concurrency or 0, count))
    if prefix_tokens:
        if not 0 < prefix_tokens <= bounds[0][0]:
            raise InputError(
                f"--prefix-tokens {prefix_tokens} must be part of every prompt, so at most {bounds[0][0]}"
            )
        load = replace(
            load,
            shared_tokens=np.full(count, prefix_tokens, np.int32),
            first_segment=np.zeros(count, np.int64),
        )
    return replace(load, arrival_ns=_poisson(rate, count, seed), rate=rate) if rate else load
