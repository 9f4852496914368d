"""Checkpoints as they are stored, held against the tensors that each method writes."""

import json

import pytest

import forerun
from forerun.formats.hf import library

pytest.importorskip("torch")
pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

LLAMA = {
    "model_type": "llama",
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 1024,
    "dtype": "float16",
}
ATTENTION = {"q": (512, 512), "k": (128, 512), "v": (128, 512), "o": (512, 512)}
FEED_FORWARD = {"gate": (1024, 512), "up": (1024, 512), "down": (512, 1024)}
HEAD = (1024, 512)
UNQUANTISED = 2 * (1024 * 512 + 5 * 512) + 2 * 4 * 32  # embeddings, norms, and the rotary frequencies


def half(rows, columns):
    return 2 * rows * columns


def awq(rows, columns):
    """qweight, qzeros and scales."""
    return rows * columns // 2 + columns // 128 * rows // 2 + columns // 128 * rows * 2


def gptq(rows, columns, bits=4, group=128):
    """Those, and g_idx."""
    return (rows * columns * bits + columns // group * rows * (bits + 16)) // 8 + 4 * columns


def nf4(rows, columns):
    return rows * columns // 2 + rows * columns // 64 * 4


def compressed(weights, activations=None, targets=("Linear",), ignore=("lm_head",)):
    group = {"targets": targets, "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ignore}


@pytest.fixture
def folder(tmp_path):
    def save(quantisation=None, base=LLAMA):
        stated = base | ({"quantization_config": quantisation} if quantisation else {})
        (tmp_path / "config.json").write_text(json.dumps(stated))
        return f"hf:{tmp_path}"

    return save


def predicted(source, **options):
    return forerun.predict(source, "b200", **{"dims": {"batch": 1, "seq": 16}} | options)


def weight_bytes(source, **options):
    return predicted(source, **options).language_model.memory.weight_bytes


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
CASES = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 128}, awq, awq, half),
    "awq spares": ({"quant_method": "AWQ", "modules_to_not_convert": ["self_attn"]}, half, awq, half),
    "gptq": ({"quant_method": "gptq", "bits": 4, "lm_head": True}, gptq, gptq, gptq),
    "gptq by module": (
        {"quant_method": "gptq", "bits": 3, "group_size": 64, "dynamic": {r"-:.*\.mlp\.": {}}},
        lambda rows, columns: gptq(rows, columns, 3, 64),
        half,
        half,
    ),
    "fp8 blocks": (
        {"quant_method": "fp8", "weight_block_size": [128, 128], "ignored_layers": ["model.layers.*.mlp"]},
        lambda rows, columns: rows * columns + 4 * (rows // 128) * (columns // 128),
        half,
        half,
    ),
    "nf4": ({"quant_method": "bitsandbytes", "load_in_4bit": True}, nf4, nf4, half),
    "int8 without a method": (
        {"load_in_8bit": True, "llm_int8_skip_modules": ["self_attn"]},
        half,
        *[lambda rows, columns: rows * columns + 4 * rows] * 2,
    ),
    "w4a16": (
        compressed(INT4, ignore=["lm_head", "re:.*self_attn.*"]),
        half,
        lambda rows, columns: rows * columns // 2 + rows * columns // 32 * 2,
        half,
    ),
    "fp8 dynamic, head too": (
        compressed(FP8, FP8, ignore=[]),
        *[lambda rows, columns: rows * columns + 2 * rows] * 3,
    ),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.layers.*.self_attn*"]},
        half,
        lambda rows, columns: rows * columns * 9 // 16,
        half,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_weights_are_those_that_the_method_stores(folder, case):
    stated, attention, feed_forward, head = CASES[case]
    layer = sum(attention(*each) for each in ATTENTION.values())
    layer += sum(feed_forward(*each) for each in FEED_FORWARD.values())
    for engine in ("eager", "serving"):
        prediction = predicted(folder(stated), engine=engine)
        assert prediction.language_model.memory.weight_bytes == pytest.approx(
            UNQUANTISED + 2 * layer + head(*HEAD), abs=256
        )
        assert prediction.parameters == predicted(folder()).parameters
        assert not prediction.inaccurate


def test_a_side_file_says_it_too_and_may_set_the_cache(folder, tmp_path):
    source, stated = folder(), {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    plain = predicted(source, engine="serving").language_model.memory
    (tmp_path / "hf_quant_config.json").write_text("\ufeff" + json.dumps({"quantization": stated}))
    memory = predicted(source, engine="serving").language_model.memory
    assert memory.weight_bytes == weight_bytes(source, dtype="float8", quantize_activations=False)
    assert 2 * memory.cache_bytes == plain.cache_bytes
    assert weight_bytes(source, dtype="float16") == plain.weight_bytes


def test_a_configuration_that_differs_only_in_storage_is_not_traced_again(folder, monkeypatch):
    predicted(folder())
    monkeypatch.setattr(library.TraceLibrary, "_tracer", None)
    assert (
        predicted(folder({"quant_method": "fp8"}, LLAMA | {"dtype": "bfloat16"})).language_model.dtype
        == "float8"
    )


@pytest.mark.parametrize("engine", ["eager", "serving"])
@pytest.mark.parametrize("options", [{}, {"mode": "decode", "dims": {"batch": 1, "context": 15}}])
def test_the_cache_takes_its_own_type(folder, engine, options):
    memory = predicted(folder(), kv_dtype="fp8_e4m3", engine=engine, **options).language_model.memory
    assert memory.cache_bytes == 2 * 2 * 16 * 128
    assert memory.weight_bytes == weight_bytes(folder())


def test_what_is_not_known_is_said(folder):
    unknown = predicted(folder({"quant_method": "aqlm"}))
    assert (unknown.inaccurate, "quantised by aqlm" in unknown.warnings[0]) == (True, True)
    misnamed = predicted(folder({"quant_method": "awq", "modules_to_not_convert": ["attention.wq"]}))
    assert "attention.wq" in misnamed.warnings[0]
    assert "nothing is quantised" in predicted(folder(), dtype="mxfp4", experts_only=True).warnings[0]


@pytest.mark.parametrize(
    "stated",
    [
        {"quant_method": "gptq", "bits": 40},
        {"quant_method": "fp8", "weight_block_size": "large"},
        {"quant_method": "awq", "modules_to_not_convert": ["re:(("]},
        {"quant_method": "awq", "modules_to_not_convert": ["re:(.*)*x"]},
        "awq",
    ],
)
def test_a_damaged_description_is_one_line(cli, folder, stated):
    assert "quantization_config" in cli("predict", folder(stated), "--on", "l4", "--dim", "seq=4").error


@pytest.mark.parametrize(
    ("layers", "experts", "stored"), [(24, 32, 13_761_264_768), (36, 128, 65_248_815_744)]
)
def test_gpt_oss_weighs_what_its_checkpoints_do(folder, layers, experts, stored, no_traces_ahead):
    sizes = {"model_type": "gpt_oss", "num_hidden_layers": layers, "num_local_experts": experts}
    source = folder({"quant_method": "mxfp4"}, sizes)
    assert weight_bytes(source, engine="serving") == pytest.approx(stored, abs=1024)
    assert weight_bytes(folder(None, sizes), dtype="mxfp4", experts_only=True) == pytest.approx(
        stored, abs=1024
    )
