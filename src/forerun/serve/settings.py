"""A serving engine's settings, under vLLM's names, and what each engine's releases take by default."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import NamedTuple

from forerun.errors import InputError
from forerun.hardware.cluster import Device
from forerun.passes.engines import SERVERS, version_of
from forerun.serve.loop import Host

_GIB = 2**30
_MOST = {"max_num_batched_tokens": 2**22, "max_num_seqs": 2**14, "block_size": 2**12, "max_model_len": 2**23}


@dataclass(frozen=True)
class Settings:
    """None leaves one to the engine."""

    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    block_size: int | None = None
    max_model_len: int | None = None
    gpu_memory_utilization: float | None = None
    num_gpu_blocks_override: int | None = None
    enable_prefix_caching: bool | None = None
    enable_chunked_prefill: bool | None = None
    async_scheduling: bool | None = None

    def __post_init__(self) -> None:
        for name, value in self.given.items():
            flag, most = (
                f"--{name.replace('_', '-')}",
                _MOST.get(name, 1 if name.startswith("gpu") else 2**26),
            )
            if not isinstance(value, bool) and not 0 < value <= most:
                raise InputError(f"{flag} must be above 0 and at most {most:,}, not {value}")

    @property
    def given(self) -> dict[str, float]:
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) is not None}


class Server(NamedTuple):
    """An engine's release, with every setting settled."""

    name: str
    family: str
    """Releases whose hosts are alike."""
    token_budget: int
    most_running: int
    block_size: int
    memory_share: float
    caches_prefixes: bool = True
    chunks_prompts: bool = True
    plans_ahead: bool = True
    prompts_go_first: bool = False
    admits_whole_prompts: bool = True
    output_reserved: float = 0
    share_is_of_what_is_left: bool = False
    """Whether `memory_share` is taken after loading, and not of the whole device."""
    sampling_bytes: float = 0
    """That the trial step at start-up takes, for each sequence and word of the vocabulary."""
    outside_bytes: tuple[float, float] = (0, 0)
    """Of libraries' own memory: on one GPU, and with others."""

    def host(self, constants: Mapping[str, float], kernels: int) -> Host:
        def own(name: str) -> float:
            return float(constants.get(f"{self.family}.{name}", constants.get(name, 0)))

        names = ("step_ns", "sequence_ns", "exposed_step_ns", "exposed_sequence_ns")
        step_ns, sequence_ns, exposed_step_ns, exposed_sequence_ns = map(own, names)
        launching_ns, front = kernels * own("launch_ns"), (own("request_ns"), own("token_ns"))
        return Host(
            step_ns, sequence_ns, exposed_step_ns, exposed_sequence_ns, launching_ns, *front, self.plans_ahead
        )


def _vllm(version: tuple[int, ...], device: Device) -> Server:
    """The figures for memory are from vLLM's logs, as llm-d-planner collected them."""
    memory = device.memory or 0
    is_large = memory >= 70 * _GIB and "a100" not in (device.like or "")
    budget = 16_384 if memory >= 160 * _GIB and version >= (0, 20) else 8192 if is_large else 2048
    server = Server(
        "vllm",
        "vllm",
        budget,
        1024 if is_large else 256,
        64 if version >= (0, 36) else 16,
        0.92 if version >= (0, 36) else 0.9,
        plans_ahead=version >= (0, 14),
        admits_whole_prompts=version >= (0, 20),
        sampling_bytes=15.4 if version >= (0, 17) else 38.9,
        outside_bytes=(0.25 * _GIB, 2.1 * _GIB) if version >= (0, 18) else (0.13 * _GIB, 0.55 * _GIB),
    )
    if version >= (0, 8):
        return server
    old = server._replace(family="vllm-v0", token_budget=8192, most_running=256, sampling_bytes=0)
    return old._replace(caches_prefixes=False, chunks_prompts=False, prompts_go_first=True)


def _sglang(version: tuple[int, ...], device: Device) -> Server:
    """Its pages of one token are counted in sixteens. It expects 0.7 of each output, and later less."""
    memory = device.memory or 0
    budget = 16_384 if memory >= 160 * _GIB else 8192 if memory >= 60 * _GIB else 2048
    server = Server("sglang", "sglang", budget, 4096, 16, 0.85, prompts_go_first=True, output_reserved=0.4)
    return server._replace(outside_bytes=(0.5 * _GIB, 1.5 * _GIB))


def _tensorrt_llm(version: tuple[int, ...], device: Device) -> Server:
    """It never preempts, since it admits only what can run to its end."""
    server = Server(
        "tensorrt-llm", "tensorrt-llm", 8192, 2048, 32, 0.9, chunks_prompts=False, output_reserved=1
    )
    return server._replace(share_is_of_what_is_left=True, outside_bytes=(1.5 * _GIB, 3 * _GIB))


def server_of(engine: str, device: Device, given: Settings) -> Server:
    name = engine.partition("@")[0]
    if name not in SERVERS:
        raise InputError(f"--engine {name} is not a serving engine; the choices are {', '.join(SERVERS)}")
    usual = {"vllm": _vllm, "sglang": _sglang}.get(name, _tensorrt_llm)(version_of(engine), device)
    stated = {
        "token_budget": given.max_num_batched_tokens,
        "most_running": given.max_num_seqs,
        "block_size": given.block_size,
        "memory_share": given.gpu_memory_utilization,
        "caches_prefixes": given.enable_prefix_caching,
        "chunks_prompts": given.enable_chunked_prefill,
        "plans_ahead": given.async_scheduling,
    }
    server = usual._replace(**{key: value for key, value in stated.items() if value is not None})  # type: ignore[arg-type]
    if given.max_num_seqs and given.max_num_batched_tokens and server.token_budget < server.most_running:
        raise InputError(
            "--max-num-batched-tokens must be at least --max-num-seqs, since each sequence takes a token"
        )
    if given.max_num_seqs:
        return server._replace(token_budget=max(server.token_budget, server.most_running))
    return server._replace(most_running=min(server.most_running, server.token_budget))
