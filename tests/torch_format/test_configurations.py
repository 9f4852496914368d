"""Which class a configuration leads to, what it is made for, and what is no model of transformers."""

import json

import pytest

import forerun
from benchmarks.language_models import SMALL, saved
from forerun.formats import hf

BERT = SMALL["bert"] | {"num_hidden_layers": 1}
POOLING = json.dumps(
    [{"type": f"sentence_transformers.models.{name}"} for name in ("Transformer", "Pooling")]
)


@pytest.fixture
def facts(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    return lambda configuration: hf.read(saved(configuration, tmp_path)[3:]).facts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tiny.gguf", "GGUF", "hf:ORG/NAME, with --engine serving and --dtype int4"),
        (
            "adapter_config.json",
            '{"peft_type": "LORA", "base_model_name_or_path": "a/b"}',
            "base model, hf:a/b",
        ),
        ("config.json", '{"_diffusers_version": "0.6.0"}', "example_inputs="),
        ("model_index.json", '{"_class_name": "StableDiffusionPipeline"}', "example_inputs="),
        ("config.json", '{"model_type": "llama", "num_hidden_layers": 1000000}', "limit is 4,096 layers"),
        ("config.json", '{"model_type": "resnet", "depths": [2, 9000]}', "limit is 4,096 layers"),
        (
            "config.json",
            '{"model_type": "a", "text_config": {"model_type": "gpt2", "n_layer": 5000}}',
            "4,096",
        ),
        ("config.json", '{"vocab_size": ' + "9" * 5000 + "}", "not JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_read_names_the_way_on(cli, write, name, content, message):
    path = write(name, content)
    for source in (f"hf:{path}", f"hf:{path.parent}", path if name.endswith("gguf") else path.parent):
        assert message in cli("predict", source).error


def test_a_known_class_is_built_under_a_type_that_is_not_known(facts):
    named = {"architectures": ["DeepseekV3ForCausalLM"], "auto_map": {"AutoConfig": "own.Config"}}
    found = facts(SMALL["deepseek_v3"] | named | {"model_type": "kimi_k2"})
    assert found.architecture == "DeepseekV3ForCausalLM"
    assert "read as deepseek_v3" in found.notes[0]


LONG = {"short_factor": [1.0] * 16, "long_factor": [2.0] * 16}


@pytest.mark.parametrize(
    ("positions", "rope", "limit"),
    [
        (32_768, {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}, 131_072),
        (40_960, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768}, 131_072),
        (163_840, {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}, 163_840),
        (4096, {"type": "linear", "factor": 4.0}, 16_384),
        (4096, {"type": "dynamic", "factor": 2.0}, 8192),
        (4096, {"rope_type": "proportional"}, 4096),
        (131_072, {"type": "longrope", "original_max_position_embeddings": 4096, **LONG}, 131_072),
        (
            131_072,  # Llama 3.2
            {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
            | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
            131_072,
        ),
    ],
)
def test_rope_scaling_stretches_the_context(facts, positions, rope, limit):
    stated = {"max_position_embeddings": positions, "rope_scaling": rope}
    assert facts(SMALL["llama"] | stated).context_limit == limit


def test_gemma_3_states_its_length_after_scaling(facts):
    stated = {"max_position_embeddings": 131_072, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    assert facts(SMALL["gemma2"] | stated | {"model_type": "gemma3_text"}).context_limit == 131_072


@pytest.mark.parametrize(
    ("configuration", "modules", "built"),
    [
        (BERT, POOLING, "BertModel"),
        (SMALL["llama"] | {"architectures": ["LlamaForCausalLM"]}, POOLING, "LlamaModel"),
        (BERT, '[{"type": "sentence_transformers.sparse_encoder.models.MLMTransformer"}]', "BertForMaskedLM"),
        (
            BERT | {"architectures": ["BertForSequenceClassification"]},
            POOLING,
            "BertForSequenceClassification",
        ),
    ],
)
def test_sentence_transformers_run_no_language_head(facts, write, configuration, modules, built):
    write("modules.json", modules)
    assert facts(configuration).architecture == built


@pytest.mark.usefixtures("facts")
def test_a_flag_chooses_the_class(cli, tmp_path):
    flags = ("predict", saved(BERT, tmp_path), "--on", "l4", "--dim", "batch=2", "--dim", "seq=8")
    masked, base = (cli(*flags, "--json", *more).json for more in ((), ("--architecture", "base")))
    head, pooler = 2 * 16 * 128 * (128 + 500), 2 * 2 * 128 * 128
    assert masked["matrix_flops"] - base["matrix_flops"] == head - pooler
    assert "--architecture base" in " ".join(masked["notes"])
    assert "sequences/s" in cli(*flags, "--architecture", "base").out
    assert 'did you mean "BertModel"' in cli(*flags, "--architecture", "BertModle").error
    assert "not a class for a model of type bert" in cli(*flags, "--architecture", "LlamaModel").error
    workload = forerun.load(flags[1], architecture="base", dims={"seq": 8})
    assert "traced as BertModel" in forerun.load(workload, dims={"seq": 9}).notes[0]


def test_whisper_says_how_much_audio_it_takes(facts):
    sizes = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1}
    notes = " ".join(facts({"model_type": "whisper", **sizes}).notes)
    assert "30 s of audio" in notes
    assert "steps of --mode decode" in notes
