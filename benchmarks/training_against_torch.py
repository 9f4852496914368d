"""Peak memory and collectives of full-size training steps, against real torch on tensors without data.

    python -m benchmarks.training_against_torch [--layers N] [--json]

The model is Llama 3 8B. Torch runs its CPU kernels here, so forerun predicts the step on CPUs.
"""

import argparse
import json
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import forerun
from benchmarks.language_models import saved
from benchmarks.torch_training import collectives_of, cpus, language_model, real_step

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
_FSDP = {"engine": "fsdp"}
CASES = [  # devices, global batch, tokens in a sequence, and options
    (1, 2, 2048, {}),
    (1, 2, 2048, {"lora": 16}),
    (1, 2, 2048, {"lora": 16, "lora_targets": ["q_proj", "v_proj"], "recompute": "full"}),
    (1, 2, 2048, {"freeze": ["embed_tokens", "layers.0", "layers.1"]}),
    (1, 2, 8192, {"recompute": "full"}),
    (1, 2, 8192, {"recompute": "selective"}),
    (1, 4, 2048, {"micro_batch": 2}),
    (8, 16, 2048, _FSDP),
    (8, 16, 2048, _FSDP | {"lora": 16}),
    (8, 16, 2048, _FSDP | {"micro_batch": 1, "zero": 2}),
    (128, 256, 8192, _FSDP | {"recompute": "selective"}),
    (128, 128, 2048, _FSDP | {"recompute": "full"}),
    (128, 256, 2048, _FSDP | {"shard_size": 8, "micro_batch": 1}),
]


def compared(folder, devices, batch, seq, options):
    options = {"dtype": "bfloat16", **options}
    real = real_step(*language_model(folder, seq), batch, devices, with_data=False, **options)
    dims = {"batch": batch, "seq": seq}
    found = forerun.predict(f"hf:{folder}", cpus(devices), mode="train", dims=dims, **options)
    return {
        "devices": devices,
        "options": options | dims,
        "real_bytes": real.peak_bytes,
        "error": found.training.memory.allocated_bytes / real.peak_bytes - 1,
        "same_collectives": collectives_of(found) == Counter(real.collectives),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--json", action="store_true")
    arguments, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        saved(LLAMA_8B | {"num_hidden_layers": arguments.layers}, Path(folder))
        for case in CASES:
            rows.append(row := compared(folder, *case))
            if not arguments.json:
                options = " ".join(f"{name}={value}" for name, value in row["options"].items())
                same = "the same" if row["same_collectives"] else "OTHER"
                size = f"{row['real_bytes'] / 2**30:6.1f} GiB {row['error']:+6.2%}"
                print(f"{size}, {same} collectives, on {row['devices']:3}: {options}", flush=True)
    if arguments.json:
        print(json.dumps(rows))


if __name__ == "__main__":
    main()
