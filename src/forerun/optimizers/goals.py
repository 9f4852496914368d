"""What each goal makes small."""

from forerun.errors import InputError, suggest
from forerun.estimate.prediction import Prediction
from forerun.optimizers.search import GOALS, Goal


def goal_named(name: str) -> Goal:
    for goal in GOALS:
        if name.strip().lower() == goal:
            return goal
    raise InputError(f'unknown goal "{name}"{suggest(name, GOALS)}')


def unit_of(goal: Goal) -> str:
    return "bytes" if goal == "memory" else "ns"


def figure(prediction: Prediction, goal: Goal) -> int:
    if goal == "memory":
        return max(device.peak_bytes for device in prediction.devices.values())
    return prediction.latency_ns if goal == "latency" else prediction.interval_ns


def shortfalls(prediction: Prediction) -> dict[str, int]:
    """The bytes that each overfull device lacks, the runtime's overhead included."""
    return {name: device.short_bytes for name, device in prediction.devices.items() if not device.fits}
