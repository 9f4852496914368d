"""The shipped constants, against a few public runs of Llama 3.1 8B. docs/accuracy.md credits the sources."""

import pytest

import forerun
from benchmarks.language_models import LLAMA_70B, saved

pytest.importorskip("torch")
pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    return saved(LLAMA_70B | sizes | {"num_attention_heads": 32}, tmp_path_factory.mktemp("8b"))


@pytest.mark.parametrize(("gpus", "clients", "milliseconds"), [(1, 8, 12.404), (2, 128, 70.298)])
def test_the_time_per_token_of_tensorrt_llm(model, gpus, clients, milliseconds):
    load = {"input_tokens": 4096, "output_tokens": 128, "concurrency": clients}
    found = forerun.serving(model, f"{gpus}xh100-sxm", engine="tensorrt-llm@1.0", **load)
    assert found.tpot_ns["mean"] / 1e6 == pytest.approx(milliseconds, rel=0.2)


def test_the_length_of_a_run_of_an_old_vllm(model):
    load = {"input_tokens": 1024, "output_tokens": 1024, "requests": 1}
    found = forerun.serving(model, "a100-sxm-40gb", engine="vllm@0.6", **load)
    assert found.duration_ns / 1e9 == pytest.approx(14.936, rel=0.2)


@pytest.mark.parametrize(("version", "share", "cache_gib"), [("0.11", 0.9, 51.38), ("0.19", 0.95, 58.11)])
def test_the_memory_that_vllm_logs(model, version, share, cache_gib):
    load = {"input_tokens": 16, "output_tokens": 2, "requests": 1}
    found = forerun.serving(model, "h100-sxm", engine=f"vllm@{version}", gpu_memory_utilization=share, **load)
    assert (found.weight_bytes / 2**30, found.cache_bytes / 2**30) == pytest.approx(
        (14.99, cache_gib), rel=0.01
    )
