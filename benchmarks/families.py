"""Decode FLOPs of every decoder family in transformers, under a serving engine, against a formula.

    python benchmarks/families.py [MODEL_TYPE ...]

The formula reads a model's modules and configuration, and no trace. A family passes if it is within 0.5% of
that, if forerun warns, or if forerun refuses it in one line.
"""

import json
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

import forerun

BATCH, CONTEXT, LAYERS = 3, 5000, 6
TOLERANCE = 0.005  # rotary embeddings and the short convolutions of recurrent layers are products too
_USUAL_WARNINGS = re.compile("leaves out some sizes|are more than the")
_UNUSUAL = re.compile(
    "expert|moe|ffn_config|kv_lora|sliding|layer_types|mamba|linear_|chunk|index_topk|ssm|state_size"
)
_OUTPUTS = ("o_proj", "out_proj", "dense", "Wo")
# Sizes without which a family's default configuration does not run.
_ROUTING = {"n_routed_experts": 16, "num_experts_per_tok": 2, "n_shared_experts": 1}
_LEFT_OPEN = {
    "bamba": {"attn_layer_indices": [2]},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"hidden_size": 2048},
        "n_layers": 2,
    },
    "deepseek_v2": _ROUTING | {"moe_intermediate_size": 1408},
    "dots1": _ROUTING,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 3},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 8, "moe_topk": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
}


def small_configuration(model_type):
    """The family's default sizes, with few layers."""
    kind = transformers.CONFIG_MAPPING[model_type]
    usual, changes = kind(), {}
    if (getattr(usual, "num_hidden_layers", None) or 0) > LAYERS and usual.get_text_config() is usual:
        changes["num_hidden_layers"] = LAYERS
    if (getattr(usual, "max_position_embeddings", None) or 2 * CONTEXT) <= CONTEXT:
        changes["max_position_embeddings"] = 2 * CONTEXT
    try:
        config = kind(**changes | _LEFT_OPEN.get(model_type, {}))
        build(config)
    except Exception:
        config = usual
    return config


def build(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def formula(config, batch=BATCH, context=CONTEXT):
    """Two FLOPs for each weight that a token meets, and for each element of a key or value that it sees."""
    model, text = build(config), config.get_text_config(decoder=True)
    flops = 0
    for path, module in model.named_modules():
        if re.search("vis(ion|ual)|audio|mtp|multi_modal|embed_tokens", path):
            continue
        if not isinstance(module, torch.nn.Embedding | torch.nn.Conv1d):
            for name, weight in module.named_parameters(recurse=False):
                if weight.dim() > 1 and not re.search("bias|A_log|norm|^D$", name):
                    flops += 2 * weight.numel() * _share_used(model, path, text)
        if type(module).__name__.endswith(("Attention", "MLA")) and hasattr(module, "scaling"):
            flops += _attention(module, text, context + 1)
    return batch * flops


def _share_used(model, path, text):
    if found := re.match(r".*adapter_list", path):  # a block that layers share has one for each of them
        return 1 / sum(not isinstance(each, torch.nn.Identity) for each in model.get_submodule(found[0]))
    return _share_of_experts(text) if ".experts" in path else 1


def _share_of_experts(text):
    def first(*names):
        parts = (text, getattr(text, "ffn_config", None))
        return next(value for name in names for part in parts if (value := getattr(part, name, None)))

    chosen = first("num_experts_per_tok", "moe_topk", "moe_top_k", "moe_k", "top_k_experts")
    count = first("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    return chosen / (count + (getattr(text, "zero_expert_num", 0) or 0))


def _attention(module, text, keys):
    kinds = getattr(text, "layer_types", None)
    kind = kinds[module.layer_idx or 0] if kinds else "sliding" * bool(getattr(text, "sliding_window", None))
    if "sliding" in kind or "chunked" in kind:
        keys = min(keys, text.attention_chunk_size if "chunked" in kind else text.sliding_window)
    if hasattr(module, "kv_b_proj"):
        rank, heads = module.kv_b_proj.in_features, module.num_heads
        flops = 0
        if indexer := getattr(module, "indexer", None):  # it scores every key, and chooses some
            flops = 2 * indexer.n_heads * (indexer.head_dim + 1) * keys
        keys = min(keys, getattr(text, "index_topk", None) or keys)
        return flops + 2 * heads * keys * (2 * rank + module.qk_rope_head_dim)
    output = next(getattr(module, name) for name in _OUTPUTS if hasattr(module, name))
    values, flops = getattr(output, "linear", output).in_features, 0
    if indexer := getattr(module, "indexer", None):  # it scores groups of keys, and chooses some
        flops = 2 * indexer.index_n_heads * indexer.index_head_dim * (keys // indexer.compress_ratio)
        keys = min(keys, indexer.token_budget)
    queries = values // getattr(module, "v_head_dim", module.head_dim) * module.head_dim
    return flops + 2 * keys * (queries + values)


def predict(config, folder, batch=BATCH, context=CONTEXT):
    stated = json.loads(config.to_json_string(use_diff=False)) | {"dtype": "bfloat16"}
    Path(folder, "config.json").write_text(json.dumps(stated))
    dims = {"batch": batch, "context": context}
    return forerun.predict(f"hf:{folder}", "h200-sxm", mode="decode", engine="serving", dims=dims)


def verdict(model_type):
    """None for a family with plain attention and no experts."""
    try:
        config = small_configuration(model_type)
        if not _UNUSUAL.search(
            " ".join(key for key, value in config.get_text_config().to_dict().items() if value)
        ):
            return None
        build(config)
    except Exception as error:
        return "has no default", type(error).__name__
    try:
        with tempfile.TemporaryDirectory() as folder:
            prediction = predict(config, folder)
    except forerun.InputError as error:
        return "refused", re.sub(r"hf:\S+ ", "", str(error))[:150]
    try:
        ratio = prediction.matrix_flops / formula(config)
    except (AttributeError, StopIteration, TypeError):
        ratio = float("nan")
    if abs(ratio - 1) <= TOLERANCE:
        return "equal", f"{ratio:.4f}"
    doubts = [warning for warning in prediction.warnings if not _USUAL_WARNINGS.search(warning)]
    return ("warns", f"{ratio:.4f} {doubts[0][:90]}") if doubts else ("WRONG", f"{ratio:.4f}")


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts = Counter()
    for model_type in sys.argv[1:] or modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if found := verdict(model_type):
            counts[found[0]] += 1
            print(f"{model_type:28}{found[0]:16}{found[1]}", flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return int(counts["WRONG"] > 0)


if __name__ == "__main__":
    sys.exit(main())
