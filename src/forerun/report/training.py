"""What a summary says of a training step."""

from collections import Counter
from collections.abc import Iterator, Sequence

from forerun.graph.recipe import Layout
from forerun.report.language import per_second
from forerun.results.prediction import Prediction
from forerun.results.stages import Chunk
from forerun.results.stepped import SteppedPrediction, stages_of
from forerun.results.training import TrainingAnswer
from forerun.units import format_bytes

_MOST_RANGES = 4
TIME_PARTS = {
    "compute_ns": "compute",
    "recomputation_ns": "recomputation",
    "communication_ns": "exposed communication",
    "bubble_ns": "pipeline bubble",
    "host_ns": "waiting for the host",
}
MEMORY_PARTS = {
    "weight_bytes": "weights",
    "gradient_bytes": "gradients",
    "optimizer_bytes": "optimizer state",
    "activation_bytes": "activations",
    "buffer_bytes": "buffers",
}


def memory_split(answer: TrainingAnswer) -> str:
    sizes = {name: getattr(answer.memory, key) for key, name in MEMORY_PARTS.items()}
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items() if size)


def throughput(answer: TrainingAnswer) -> tuple[float, str]:
    """A rate, and what it counts."""
    if answer.tokens_per_second:
        return answer.tokens_per_second, "tokens"
    return answer.samples_per_second, "samples"


def lines(answer: TrainingAnswer) -> Iterator[tuple[str, str]]:
    rate, unit = throughput(answer)
    each = f" ({per_second(rate / answer.devices)} per device)" if answer.devices > 1 else ""
    yield (
        "throughput",
        f"{per_second(rate)} {unit}/s{each}" + (f", MFU {answer.mfu:.0%}" if answer.mfu else ""),
    )
    if answer.hours is not None and answer.tokens:
        cost = "" if answer.cost is None else f", and cost {money(answer.cost)}"
        yield "whole run", f"{short_count(answer.tokens)} tokens take {hours(answer.hours)}{cost}"
    elif answer.cost_per_hour is not None:
        yield "cost", f"{money(answer.cost_per_hour)} an hour; add --tokens for a whole run"
    shares = {
        name: getattr(answer.time, key) / (answer.time.total_ns or 1) for key, name in TIME_PARTS.items()
    }
    if len(notable := [f"{name} {share:.0%}" for name, share in shares.items() if share >= 0.005]) > 1:
        yield "time", ", ".join(notable)
    if described := layout(answer):
        yield "layout", described
    if answer.recompute != "none" or answer.recomputation_bound_ns is not None:
        yield "recompute", recomputation(answer.recompute)


def layout(answer: TrainingAnswer) -> str:
    parts = [Layout(**answer.layout).flags] if max(answer.layout.values()) > 1 else []
    parts += [f"ZeRO {answer.zero}"] if answer.zero and answer.devices > 1 else []
    if answer.micro_batches > 1:
        parts.append(f"{answer.micro_batches:,} micro-batches of {answer.micro_batch:,}")
    if answer.virtual_stages > 1:
        parts.append(f"{answer.virtual_stages} interleaved chunks on each stage")
    elif answer.schedule:
        parts.append({"gpipe": "GPipe"}.get(answer.schedule, "1F1B"))
    return ", ".join(parts)


def layers_in(chunks: Sequence[Chunk], units: int) -> str:
    """Counted from 0. Of the model's `units`, the first comes before its layers, and the last after them."""
    held = [[unit - 1 for unit in chunk if 0 < unit < units - 1] for chunk in chunks]
    parts = [f"{own[0]}-{own[-1]}" if own[1:] else str(own[0]) for own in held if own]
    if len(parts) > _MOST_RANGES:
        parts[2:-1] = ["..."]
    return ", ".join(["input"] * (0 in chunks[0]) + parts + ["output"] * (units - 1 in chunks[-1]))


def layers_by_stage(prediction: SteppedPrediction) -> list[str]:
    stages, count = stages_of(prediction), len(prediction.devices)
    return [layers_in(stages.chunks[stage::count], stages.units) for stage in range(count)]


def recomputation(policies: str) -> str:
    if "," not in policies:
        return policies
    counts = Counter(policies.split(","))
    return ", ".join(
        f"{policy} in {count} layer{'s' * (count > 1)}" for policy, count in sorted(counts.items())
    )


def ways_to_fit(prediction: Prediction) -> Iterator[str]:
    answer = prediction.training
    assert answer
    memory = answer.memory
    if memory.activation_bytes >= prediction.devices[memory.device].short_bytes:
        recompute = ["--recompute auto"] * (answer.recompute == "none")
        smaller = ["a smaller --micro-batch"] * (answer.micro_batch > 1)
        if ways := [*recompute, *smaller]:
            yield f"{' or '.join(ways)}, to hold fewer activations"
    yield "`forerun recommend --mode train` finds the fastest settings that fit"


def short_count(count: float) -> str:
    """As people count tokens and parameters: 300B."""
    size, suffix = next(
        each for each in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K"), (1, "")) if count >= each[0]
    )
    return f"{float(f'{count / size:.3g}'):g}{suffix}"


def hours(count: float) -> str:
    if count < 1:
        return f"{60 * count:.2g} minutes"
    return f"{per_second(count)} hours" + (f" ({per_second(count / 24)} days)" if count > 72 else "")


def money(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.2f}"
