"""Estimating by running the model on a real runtime."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from os import PathLike
from typing import NamedTuple

import numpy as np

from forerun.checks import checked
from forerun.costs.profile import Conditions, MeasuredCosts, Profile, profiled_nodes
from forerun.errors import InputError, some_of
from forerun.estimate.estimator import CostEstimator
from forerun.estimate.priced import Priced
from forerun.estimate.pricing import Pricing
from forerun.estimate.sources import Ready
from forerun.files import temporary_folder, user_path
from forerun.formats.runtimes import only_predictable
from forerun.graph.builder import graph_of
from forerun.graph.graph import Graph
from forerun.graph.workload import Bindings, Workload
from forerun.hardware.cluster import Cluster, Device
from forerun.hardware.local import LOCAL, core_count, processor_name
from forerun.hardware.resources import disturbance
from forerun.hardware.targets import Target, load_cluster
from forerun.notes import StandingNote
from forerun.passes.converting import main_float_type
from forerun.passes.driver import bind, run_passes, with_observed
from forerun.passes.profiled import as_one_kernel, with_times
from forerun.results.measurement import Measurement
from forerun.runtimes import timing
from forerun.runtimes.child import DEFAULT_TIMEOUT_S, Child, RunError, check_timeout
from forerun.runtimes.inputs import Arrays, Given, make_inputs, read_inputs
from forerun.runtimes.installed import TITLES, runtime_version
from forerun.runtimes.node_times import NodeTimes, node_times
from forerun.runtimes.runtime import KernelRun, Setup, runtime_for
from forerun.runtimes.shapes import check_room, depends_on_data, observed
from forerun.runtimes.statistics import noise, robust_mean
from forerun.schedule.simulate import simulate
from forerun.units import format_bytes, format_time

MAX_STEPS, MAX_THREADS = 10_000_000, 1024

_FEWEST_FOR_A_RANGE = 3
_MOST_UNPLACED = 0.05
_NOTABLE_BYTES = 16 << 20
_MOST_CALL_NS, _MOST_DISPATCH_NS = 1_000_000, 5000


class _Runs(NamedTuple):
    timing: timing.Timing
    kernels: list[list[KernelRun]]
    live_bytes: int | None
    loading_bytes: int | None
    warnings: Sequence[str]


class MeasuringCostEstimator(CostEstimator):
    """Runs each graph on this machine, in child processes that each have `timeout` seconds.

    After a warm-up come `steps` timed runs (None: about two seconds of them), one after another or, with a
    `concurrency`, on that many threads. `inputs` is a mapping or an .npz file; the rest are made up.

    `predict_costs` takes any pruned, rewired or reordered version of the graph, and runs it on one device
    with the workload's feeds and fetches. A conditional, a loop or an ONNX function runs whole, so its inside
    cannot be changed.
    """

    @checked
    def __init__(
        self,
        cluster: Target,
        *,
        steps: int | None,
        concurrency: int = 0,
        runtime: str | None = None,
        provider: str | None = None,
        inputs: Given = None,
        allow_pickle: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT_S,
        on_progress: Callable[[str], object] | None = None,
    ) -> None:
        if steps is not None and not 1 <= steps <= MAX_STEPS:
            raise InputError(f"steps must be from 1 to {MAX_STEPS:,}, not {steps}")
        if not 0 <= concurrency <= MAX_THREADS:
            raise InputError(f"concurrency must be from 0 to {MAX_THREADS:,}, not {concurrency}")
        check_timeout(timeout)
        self._device = _this_machine(load_cluster(cluster), provider)
        threads = self._device.threads or core_count()
        self._setup = Setup(threads, self._device.slots, provider, concurrency, allow_pickle)
        if self._setup.threads > MAX_THREADS:
            raise InputError(f"threads must be at most {MAX_THREADS:,}, not {self._setup.threads}")
        self._steps, self._concurrency, self._timeout_s = steps, concurrency, timeout
        self._runtime_name, self._stated = runtime, read_inputs(inputs)
        self._input_files = [user_path(inputs)] if isinstance(inputs, str | PathLike) else []
        self._tell = on_progress or (lambda stage: None)

    @checked
    def initialize(self, workload: Workload) -> None:
        self._runtime = runtime_for(workload, self._runtime_name)
        runtime_version(self._runtime.name)  # says what to install
        if flag := only_predictable(workload):
            raise InputError(f"{flag} can only be predicted: {self._runtime.name} runs the model as it is")
        if workload.model and workload.model.quantisation and not workload.bindings.dtype:
            dtype = main_float_type(workload.graph)
            workload = bind(workload.model, replace(workload.bindings, dtype=dtype))
            workload = workload.with_warnings(f"the checkpoint is quantised, but is measured in {dtype}")
        check_room(workload)
        self._given = self._runtime.examples(workload) | self._stated
        self._inputs = make_inputs(workload, self._given)
        super().initialize(workload)

    @checked
    def predict_costs(self, graph: Graph) -> Measurement:
        workload, seen = self._runtime.checked(self.workload.with_graph(graph), self._setup), Bindings()
        inputs = self._inputs
        if graph is not self.workload.graph:
            inputs = make_inputs(workload) | inputs
        try:
            runs = self._run(workload, inputs)
        except RunError:
            for warning in workload.warnings:  # one of them may be the cause
                logging.getLogger("forerun").warning("%s", warning)
            raise
        if workload.model and depends_on_data(workload):
            self._tell("learning shapes")
            seen = observed(workload, inputs, self._setup, self._timeout_s)
            workload = with_observed(workload, seen)
        self._tell("matching kernels to nodes")
        return self._measurement(workload, seen, runs)

    def _run(self, workload: Workload, inputs: Arrays) -> _Runs:
        runtime = self._runtime
        with temporary_folder() as folder:
            job = runtime.prepare(workload, inputs, self._setup, folder)

            def child(stage: str, **own: str) -> Child:
                self._tell(stage)
                what = f"{stage} {workload.name} on {TITLES[runtime.name]}"
                return Child(what, timeout_s=self._timeout_s, environment={**runtime.environment, **own})

            with child("timing") as process:
                timed = process.call(timing.time_job, runtime, job, self._steps, self._concurrency)
                kernels = []
                if runtime.times_ops(self._setup):
                    self._tell("profiling")
                    expected = min(timed.samples_ns), int(workload.graph.repeats.sum())
                    kernels = process.call(timing.profile_job, runtime, job, *expected)
            live_bytes, loading_bytes = timed.device_bytes, None
            if timed.on_host and timed.running_bytes is not None:
                with child("measuring memory", **timing.MEMORY_ENVIRONMENT) as process:
                    live_bytes, loading_bytes = process.call(timing.measure_memory, runtime, job)
        return _Runs(timed, kernels, live_bytes, loading_bytes, job.warnings)

    def _measurement(self, workload: Workload, seen: Bindings, runs: _Runs) -> Measurement:
        timed, samples_ns = runs.timing, runs.timing.samples_ns
        engine = self._runtime.engine(workload, self._setup)
        as_run = run_passes(workload, engine.run_passes)
        latency_ns = int(robust_mean(samples_ns))
        times = node_times(as_run.cut().graph, runs.kernels, latency_ns)
        if runs.kernels:
            time_ns = dict.fromkeys(as_run.graph.names, 0) | times.by_node
            in_run_order = with_times(_in_run_order(as_run, times), time_ns)
        else:
            in_run_order = as_one_kernel(as_run, latency_ns)
        source = Ready(MeasuredCosts(), replace(engine, run_passes=(lambda _: in_run_order,), overheads=None))
        cluster = Cluster([timed.gpu.as_device() if timed.gpu else replace(self._device, slots=1)])
        priced = Priced.of(workload, cluster, Pricing.of(source, cluster))
        placement = np.zeros(len(priced.cut.graph), np.int32)
        timeline = simulate(priced.program, placement[priced.program.nodes])
        simulated = priced.prediction(priced.outcome(timeline, placement), "in-order")

        serial = self._concurrency < 2
        slow_spell = _slow_spell(times, latency_ns) if serial and runs.kernels else None
        unrest = disturbance(timed.cpu_share) or noise(samples_ns, compare_halves=serial) or slow_spell
        profile = Profile(
            model=workload.name,
            conditions=Conditions(
                runtime=self._runtime.name,
                runtime_version=runtime_version(self._runtime.name),
                provider=timed.provider,
                processor=timed.gpu.name if timed.gpu else processor_name(),
                threads=self._setup.threads,
                concurrency=self._concurrency,
            ),
            latency_ns=latency_ns,
            latency_range_ns=_range(samples_ns, latency_ns),
            peak_bytes=None,
            noisy=bool(unrest),
            shapes={name: list(shape) for name, shape in seen.shapes.items()},
            branches=dict(seen.branches),
            trips=dict(seen.trips),
            nodes=profiled_nodes(workload.cut().graph, as_run, times.by_node) if runs.kernels else {},
        )
        warnings = [*simulated.warnings, *runs.warnings, *self._doubts(seen, times, unrest)]
        notes = [*_notes(profile, runs, times), *simulated.notes]
        stated = replace(simulated, latency_ns=latency_ns, notes=notes, _warnings=warnings)
        files = [*self._input_files, *(workload.model.files() if workload.model else ())]
        return Measurement(
            **{field.name: getattr(stated, field.name) for field in fields(stated)},
            samples_ns=samples_ns,
            profiled_ns=times.profiled_ns,
            _wall_ns=timed.wall_ns,
            _profile=profile,
            _inputs=[path.absolute() for path in files],
            _live_bytes=runs.live_bytes,
            _overheads=_overheads(runs, int(timeline.persistent_bytes[0])),
        )

    def _doubts(self, seen: Bindings, times: NodeTimes, unrest: str | None) -> list[str]:
        doubts = []
        if unrest:
            doubts.append(f"the machine was too noisy to trust this: {unrest}; measure again when it is idle")
        if self._setup.threads > core_count():
            doubts.append(f"{self._setup.threads} threads had to share {core_count()} cores")
        if self._device.like != LOCAL:
            doubts.append(f'this was measured on this machine, which is assumed to be "{self._device.name}"')
        made_up = self._inputs.keys() - {name.removesuffix(":0") for name in self._given} - self._given.keys()
        if made_up and (open_parts := [*seen.branches, *seen.trips, *seen.shapes]):
            doubts.append(
                f'the work depends on the data (at "{open_parts[0]}"), and {some_of(sorted(made_up), 3)} '
                "had generated values; give real ones with --inputs"
            )
        if times.unplaced > _MOST_UNPLACED:
            doubts.append(
                f"{times.unplaced:.0%} of the time matches no node, so it is spread over the others"
            )
        return doubts


def _this_machine(cluster: Cluster, provider: str | None) -> Device:
    local = [device for device in cluster.devices if device.like == LOCAL]
    could_be = [device for device in cluster.devices if provider or device.kind.lower() in ("cpu", "")]
    if not (local or could_be):
        raise InputError(f'cannot measure on {some_of(cluster.names)}: runs happen on this machine, "local"')
    return (local or could_be)[0]


def _in_run_order(as_run: Workload, times: NodeTimes) -> Workload:
    rank = {name: index for index, name in enumerate(times.by_node)}
    return as_run.with_graph(graph_of(sorted(as_run.graph, key=lambda node: rank.get(node.name, len(rank)))))


def _slow_spell(times: NodeTimes, latency_ns: int) -> str | None:
    """A profiler only adds time, so profiled runs that are much faster mean disturbed timed ones."""
    dispatch_ns = _MOST_CALL_NS + _MOST_DISPATCH_NS * len(times.by_node)
    faster = 1.25 * times.profiled_ns + dispatch_ns < latency_ns
    return "profiled runs were faster than timed ones" if faster else None


def _range(samples_ns: Sequence[int], latency_ns: int) -> tuple[int, int] | None:
    if len(samples_ns) < _FEWEST_FOR_A_RANGE:
        return None
    low, high = np.percentile(samples_ns, (5, 95))
    return min(int(low), latency_ns), max(int(high), latency_ns)


def _overheads(runs: _Runs, persistent_bytes: int) -> dict[str, int]:
    """What the operating system saw on top of weights and live tensors."""
    if runs.live_bytes is None or not runs.timing.on_host:
        return {}
    return {
        "arena": max((runs.timing.running_bytes or 0) - runs.live_bytes, 0),
        "loading": max((runs.loading_bytes or 0) - persistent_bytes - runs.live_bytes, 0),
    }


def _notes(profile: Profile, runs: _Runs, times: NodeTimes) -> list[str]:
    count, gap = len(runs.timing.samples_ns), times.profiled_ns / max(profile.latency_ns, 1) - 1
    notes = [f"{count:,} timed run{'s' * (count != 1)} with {profile.conditions}"]
    if profile.conditions.concurrency > 1:
        notes.append(f"throughput {count * 1e9 / runs.timing.wall_ns:,.1f} runs a second")
    if runs.kernels:
        added = f"the ops added up to {format_time(times.profiled_ns)} ({gap:+.0%})"
        notes.append(StandingNote(f"under the profiler {added}; their times are scaled to the latency"))
    else:
        notes.append(
            "this provider does not time individual ops; the latency includes copying the inputs and outputs"
        )
    if (
        runs.loading_bytes
        and (more := (runs.timing.loading_bytes or 0) - runs.loading_bytes) > _NOTABLE_BYTES
    ):
        notes.append(
            f"with the default allocator, loading took {format_bytes(more)} more memory, which varies from "
            "run to run"
        )
    if runs.live_bytes is None:
        notes.append("memory is simulated: it is measured only on a CPU under Linux, or by torch on a GPU")
    return notes
