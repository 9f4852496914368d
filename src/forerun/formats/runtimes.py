"""The runtimes, and the providers that they run on, as users name them."""

from forerun.errors import InputError, suggest
from forerun.graph.mesh import AXES
from forerun.graph.op import ONNX_DOMAIN
from forerun.graph.recipe import FIELDS
from forerun.graph.tensor import FLOATS
from forerun.graph.workload import Workload

CPU = "cpu"

# Each has a package here, with the modules `engine`, `measuring`, `session` and `probing`.
_BY_DOMAIN = {ONNX_DOMAIN: "onnxruntime", "tensorflow": "tensorflow", "aten": "torch"}
_OTHER_NAMES = {"ort": "onnxruntime", "onnx": "onnxruntime", "tf": "tensorflow", "pytorch": "torch"}


def runtime_named(name: str) -> str:
    plain = "".join(filter(str.isalnum, name.lower()))
    plain = _OTHER_NAMES.get(plain, plain)
    if plain not in _BY_DOMAIN.values():
        raise InputError(f'unknown runtime "{name}"{suggest(plain, _BY_DOMAIN.values())}')
    return plain


def runtime_of(workload: Workload) -> str | None:
    """The one that runs this model's ops."""
    domains = {op.domain for op in workload.graph.op_kinds[0]}
    return next((runtime for domain, runtime in _BY_DOMAIN.items() if domain in domains), None)


def only_predictable(workload: Workload) -> str | None:
    """The flag, if any, with which it was asked for as the runtime here does not run it."""
    bindings = workload.bindings
    own_engine = {"torch": "eager", None: None}.get(runtime := runtime_of(workload), runtime)
    if bindings.engine and bindings.engine.partition("@")[0] not in (own_engine, "unfused"):
        return f"--engine {bindings.engine}"
    if bindings.dtype and not (workload.is_architecture and bindings.dtype in FLOATS):
        return f"--dtype {bindings.dtype}"
    names = ("autocast", "channels_last", "kv_dtype", *AXES, "cp", *FIELDS)
    usual = {"optim": ("adamw", "sgd"), "recompute": ("none",)}
    asked = (
        name for name in names if (value := getattr(bindings, name)) and value not in usual.get(name, ())
    )
    return next((f"--{name.replace('_', '-')}" for name in asked), None)


def plain_provider(name: str | None) -> str:
    """Takes CUDAExecutionProvider for "cuda"."""
    return (name or CPU).strip().lower().removesuffix("executionprovider")
