"""What eager PyTorch adds to a graph (kept tensors, the host's work, scratch), and how it is calibrated."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from operator import eq
from typing import Any, cast

from forerun.costs.calibrated.torch import gpu as gpu_kernels
from forerun.costs.calibrated.torch import kernels
from forerun.costs.calibrated.torch.layouts import is_channels_last, is_contiguous
from forerun.costs.calibrated.torch.matrix import LSTM_GATES, uses_onednn
from forerun.errors import InputError
from forerun.formats.runtimes import CPU, plain_provider
from forerun.formats.torch.ops import own_op
from forerun.formats.torch.outline import layer_of
from forerun.graph.engine import Engine
from forerun.graph.graph import Node
from forerun.graph.op import Op
from forerun.graph.work import Convolution, Free, Recurrent, pieces
from forerun.graph.workload import Workload
from forerun.hardware.catalogue import Gpu
from forerun.passes.buffers import add_scratch, in_order, with_facts
from forerun.passes.editor import Editor, edited
from forerun.passes.engines import engine_of
from forerun.passes.folding import fold_weight_views
from forerun.runtimes.calibration.calibrator import Calibrator, Probing
from forerun.runtimes.child import Child
from forerun.runtimes.heap import KEEPING_ENVIRONMENT, LEAST_MAPPED, heap_of
from forerun.runtimes.installed import in_runtime

_NEED_CONTIGUOUS = ("layer_norm", "native_layer_norm", "softmax", "_softmax", "log_softmax", "linear")
_GIVEN_BACK = 0.5  # a small block near the end of the heap pins all below it; page faults show about half
# The probes have more convolutions than a model, and none may have to be compiled twice.
_ROOMY_CACHES = {"LRU_CACHE_CAPACITY": "16384", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16384"}

_Scopes = Callable[[Node], list[str]]
"""The calls of modules that a node is inside, outermost first."""
_Held = tuple[tuple[str, tuple[str, ...]], ...]
"""The last node of each call of a module, with the tensors that live until then."""


def torch_engine(workload: Workload, *, on_cpu: bool = True) -> Engine:
    """The trace of an `hf:` model knows when Python lets go of each tensor; a module's export does not."""
    if (engine := engine_of(workload)).load_passes or engine.run_passes:
        return replace(engine, run_passes=(*engine.run_passes, _warn_of_fusion))
    scratch = [partial(add_scratch, scratch_bytes=_scratch_bytes)] if on_cpu else []
    return replace(engine, run_passes=(*scratch, _hold_arguments, partial(_add_host_work, on_cpu=on_cpu)))


def _warn_of_fusion(workload: Workload) -> Workload:
    return workload.with_warnings(
        "the calibration is of eager PyTorch, so the fused kernels of this engine are guesses"
    )


def _hold_arguments(workload: Workload) -> Workload:
    """A module's arguments live until it returns."""
    module = getattr(workload.model, "module", None)
    workload = workload.with_warnings(*fast_path_warnings(module))
    if module is None or not workload.fetches:
        return workload
    held = _held_arguments(list(workload.cut().graph), _scopes_in(module))
    return edited(workload, _insert_holds, lambda op: None, held)


def _add_host_work(workload: Workload, *, on_cpu: bool) -> Workload:
    module = getattr(workload.model, "module", None)
    has_modules = module is not None or workload.is_architecture
    calls = _module_calls(workload.cut().graph, _scopes_in(module)) if has_modules else {}
    return with_facts(workload, module_calls=calls, fresh_bytes=_fresh_bytes(workload) if on_cpu else {})


def fast_path_warnings(module: Any) -> list[str]:
    parts = module.modules() if module is not None else ()
    layers = (part for part in parts if type(part).__name__ == "MultiheadAttention")
    if not any(getattr(layer, "batch_first", False) and not layer.training for layer in layers):
        return []
    return [
        "torch may fuse this module's attention layers and skip padded tokens; predictions and op shares "
        "are for the unfused layers"
    ]


def _scratch_bytes(op: Op) -> int:
    """What a kernel holds at its peak, besides its inputs and results."""
    if op.implicit or isinstance(op.work, Free) or not op.inputs or not op.outputs:
        return 0
    x, y = op.input(0), op.outputs[0]
    if isinstance(op.work, Convolution) and uses_onednn(op, op.work):
        # The reordered input and weights are gone before the result is put back in order.
        reordered = op.input(1).bytes + (0 if is_channels_last(op) else x.bytes)
        return reordered if is_channels_last(op) else max(reordered, y.bytes)
    if op.type == "convolution_backward" and any(isinstance(p, Convolution) for p in pieces(op.work)):
        return sum(spec.bytes for spec in op.inputs if spec)
    if layers := [work for work in pieces(op.work) if isinstance(work, Recurrent)]:
        return max(map(_recurrent_elements, layers, range(len(layers)))) * y.bytes // max(y.size, 1)
    if op.type in ("max_pool1d", "max_pool2d", "max_pool3d"):
        return 8 * y.size  # the indices of the maxima, wanted or not
    return x.bytes if op.type in _NEED_CONTIGUOUS and not is_contiguous(op) else 0


def _recurrent_elements(work: Recurrent, depth: int) -> int:
    """Of a layer: its input, one direction's gates, its states. oneDNN also reorders an LSTM's weights."""
    gates = work.gates * work.hidden_size
    weights = gates * (work.input_size + work.hidden_size) * (work.gates == LSTM_GATES)
    each_step = work.input_size * (depth > 0) + gates + work.directions * work.hidden_size
    return weights + work.steps * work.batch * each_step


def _scopes_in(module: Any) -> _Scopes:
    """A list of modules is never called, but a `Sequential` is. Only a live module tells them apart."""
    if module is None:
        return lambda node: node.layer.split("/") if node.layer else []
    called = {layer_of(path) for path, part in module.named_modules() if _is_called(part)}

    def scopes(node: Node) -> list[str]:
        paths = (node.layer[: name.end()] for name in re.finditer("[^./]+", node.layer))
        return [path for path in paths if path in called]

    return scopes


def _is_called(module: Any) -> bool:
    return getattr(module.forward, "__name__", "") != "_forward_unimplemented"


def _shared_depth(one: Sequence[str], other: Sequence[str]) -> int:
    return sum(takewhile(bool, map(eq, one, other)))


def _held_arguments(nodes: Sequence[Node], scopes_of: _Scopes) -> _Held:
    nodes = [node for node in nodes if not node.op.implicit]
    scopes = list(map(scopes_of, nodes))
    ends: list[list[int]] = [[] for _ in nodes]  # for each scope of a node, where that call ends
    for at in reversed(range(len(nodes))):
        shared = _shared_depth(scopes[at], scopes[at + 1]) if at + 1 < len(nodes) else 0
        ends[at] = [ends[at + 1][depth] if depth < shared else at for depth in range(len(scopes[at]))]
    made: dict[str, int] = {}
    held: dict[int, set[str]] = defaultdict(set)
    for at, node in enumerate(nodes):
        for tensor in made.keys() & set(node.inputs):
            entered = [end for end in ends[at] if end not in ends[made[tensor]]]
            if entered and entered[0] > at:
                held[entered[0]].add(tensor)
        made.update(dict.fromkeys(node.outputs, at))
    return tuple((nodes[end].name, tuple(sorted(tensors))) for end, tensors in held.items())


def _insert_holds(editor: Editor[None], held: _Held) -> None:
    for name, tensors in held:
        last, inputs = editor.port(f"^{name}"), list(map(editor.port, tensors))
        op = editor.op(_hold, [tensor.node for tensor in inputs], tuple(tensor.port for tensor in inputs))
        editor.insert(f"{name} (returned)", op, [*inputs, last], [], like=last.node)


def _hold(makers: Sequence[Op], ports: Sequence[int]) -> Op:
    reader = Op("", tuple(op.outputs[port] for op, port in zip(makers, ports, strict=True)))
    return own_op("hold", [(reader, position) for position in range(len(ports))], [])


def _module_calls(nodes: Iterable[Node], scopes_of: _Scopes) -> dict[str, int]:
    calls, before = {}, list[str]()
    for node in nodes:
        inside = before if node.op.implicit or node.phase == "backward" else scopes_of(node)
        calls[node.name] = len(inside) - _shared_depth(before, inside)
        before = inside
    return calls


def _fresh_bytes(workload: Workload) -> dict[str, int]:
    """By node. A heap that is given back after each run pays for its pages as it grows again."""
    heap = heap_of(in_order(workload, fold_weight_views))
    fresh, slack = Counter(heap.mapped), 2 * max(LEAST_MAPPED, heap.largest_block)
    mapped = 0 if max(heap.live.values(), default=0) > slack else slack
    for name, size in heap.live.items():
        fresh[name] += int(_GIVEN_BACK * max(size - mapped, 0))
        mapped = max(mapped, size)
    return fresh


def device_named(provider: str | None) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d{1,4})?", device := plain_provider(provider)):
        raise InputError(f'torch has no provider "{provider}"; the choices are cpu, cuda and cuda:N')
    return device


class TorchCalibrator(Calibrator):
    name = "torch"
    environment = KEEPING_ENVIRONMENT | _ROOMY_CACHES
    kernels, guess = staticmethod(kernels.kernels), staticmethod(kernels.guess)

    def on(self, provider: str | None) -> Calibrator:
        return self if (device := device_named(provider)) == CPU else TorchGpuCalibrator(device)

    def engine(self, workload: Workload, channel_block: int) -> Engine:
        return torch_engine(workload, on_cpu=self.provider == CPU)


class TorchGpuCalibrator(TorchCalibrator):
    provider = "cuda"
    kernels, guess = staticmethod(gpu_kernels.kernels), staticmethod(gpu_kernels.guess)

    def __init__(self, device: str) -> None:
        self._device = device

    def gpu(self) -> Gpu | None:
        self.installed()
        with Child("looking for the GPU") as child:
            return cast(Gpu, child.call(in_runtime, "torch.devices:gpu_of", self._device))

    def probing(self, threads: Sequence[int]) -> Probing:
        return cast(Probing, in_runtime("torch.probing:GpuProbing", self._device))


CALIBRATOR = TorchCalibrator()
