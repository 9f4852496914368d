"""Attention and experts under an engine, held against a formula that reads no trace."""

import pytest

import forerun

pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

from benchmarks import families  # noqa: E402

LATENT = {
    "hidden_size": 256,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_hidden_layers": 1,
    "first_k_dense_replace": 1,
    "intermediate_size": 256,
    "vocab_size": 512,
    "q_lora_rank": 64,
}


@pytest.mark.parametrize(
    "family", ["deepseek_v32", "gpt_oss", "llama4_text", "longcat_flash", "qwen3_next", "dbrx", "jamba"]
)
def test_decode_flops_equal_the_formula(family, no_traces_ahead):
    assert families.verdict(family)[0] == "equal"


def test_a_latent_cache_is_read_as_it_is_and_expanded_only_for_many_tokens(tmp_path):
    config = transformers.DeepseekV3Config(**LATENT)
    step = families.predict(config, tmp_path, batch=2, context=4095)
    assert step.matrix_flops == pytest.approx(families.formula(config, 2, 4095), rel=1e-4)
    memory = step.language_model.memory
    assert memory.cache_bytes == 2 * 4096 * (512 + 64) * 2 > 20 * memory.activation_bytes
    chunk = forerun.predict(
        f"hf:{tmp_path}", "h200-sxm", engine="serving", dims={"seq": 1024, "context": 1024}
    )
    assert "latent_attention" not in {each.op for each in chunk.nodes}


def test_eager_experts_wait_for_the_host_where_there_is_no_grouped_kernel(tmp_path):
    """transformers' own estimate for this layer on an A100 is 3.5 ms."""
    transformers.Qwen3MoeConfig(num_hidden_layers=1, vocab_size=512, dtype="bfloat16").save_pretrained(
        tmp_path
    )
    options = {"mode": "decode", "dims": {"batch": 32, "context": 512}}
    looped, grouped = (
        forerun.predict(f"hf:{tmp_path}", on, **options) for on in ("a100-sxm-80gb", "h100-sxm")
    )
    assert looped.latency_ns - grouped.latency_ns == pytest.approx(3.5e6 - 1e6, rel=0.25)


def test_grouped_heads_store_their_scores_on_an_old_gpu_with_an_old_torch(tmp_path):
    sizes = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 1}
    transformers.LlamaConfig(**sizes, intermediate_size=64, vocab_size=64).save_pretrained(tmp_path)

    def predicted(on, engine):
        return forerun.predict(
            f"hf:{tmp_path}", on, engine=engine, dtype="float16", dims={"batch": 1, "seq": 2048}
        )

    old, newest, ampere = predicted("t4", "eager@2.13"), predicted("t4", None), predicted("a10", "eager@2.13")
    scores = 8 * 2048**2 * 4
    assert old.devices["t4"].peak_bytes > scores > newest.devices["t4"].peak_bytes
    assert ["torch 2.15" in str(each.warnings) for each in (old, newest, ampere)] == [True, True, False]


def test_an_engine_scans_a_prompt_of_any_length_in_one_kernel_and_keeps_the_same_state(tmp_path):
    sizes = {"hidden_size": 128, "num_heads": 4, "n_groups": 1, "num_hidden_layers": 2, "vocab_size": 64}
    transformers.Mamba2Config(**sizes, dtype="bfloat16").save_pretrained(tmp_path)

    def predicted(engine, seq):
        return forerun.predict(f"hf:{tmp_path}", "l4", engine=engine, dims={"batch": 2, "seq": seq})

    eager, served = predicted("eager", 23), predicted("serving", 100_000)
    assert [each.op for each in served.nodes].count("fused_scan") == 2
    assert served.language_model.memory.cache_bytes == eager.language_model.memory.cache_bytes
    assert served.language_model.tokens_per_second > eager.language_model.tokens_per_second


def test_float8_experts_are_faster_than_16_bit_ones_on_hopper(tmp_path):
    transformers.MixtralConfig(num_hidden_layers=1, vocab_size=512).save_pretrained(tmp_path)
    options = {"engine": "serving", "mode": "decode", "dims": {"batch": 1, "context": 99}}
    narrow, wide = (
        forerun.predict(f"hf:{tmp_path}", "h100-sxm", dtype=each, **options) for each in ("fp8", "bf16")
    )
    assert 0.45 < narrow.latency_ns / wide.latency_ns < 0.8


def test_arithmetic_on_a_norms_weight_is_in_the_norms_kernel(tmp_path):
    transformers.GemmaConfig(num_hidden_layers=1, vocab_size=512).save_pretrained(tmp_path)
    options = {"engine": "serving", "dtype": "bfloat16", "dims": {"batch": 1, "seq": 9}}
    nodes = forerun.predict(f"hf:{tmp_path}", "l4", **options).nodes
    timed = [each.op for each in nodes if "norm" in each.name and each.end_ns > each.start_ns]
    assert timed == ["fused_norm"] * 3
