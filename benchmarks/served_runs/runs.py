"""From a row of runs.csv or memory.csv to the arguments of `forerun.serving`, with what a user would know."""

import json
import re
import tempfile
from functools import cache
from pathlib import Path

from rows import read_rows

import forerun

SCRATCH = tempfile.TemporaryDirectory()
SETTINGS = {
    "max_batched_tokens": ("max_num_batched_tokens", int),
    "max_seqs": ("max_num_seqs", int),
    "max_model_len": ("max_model_len", int),
    "memory_fraction": ("gpu_memory_utilization", float),
    "gpu_memory_utilization": ("gpu_memory_utilization", float),
    "chunked_prefill": ("enable_chunked_prefill", "1".__eq__),
    "prefix_caching": ("enable_prefix_caching", "1".__eq__),
    "async_scheduling": ("async_scheduling", "1".__eq__),
    **{axis: (axis, int) for axis in ("tp", "pp", "dp", "ep")},
}


@cache
def model_of(folder, config):
    return forerun.load(
        f"hf:{folder / 'configs' / config}", mode="decode", engine="vllm", dims={"batch": 1, "context": 99}
    )


def _types(row, folder):
    """Checkpoints in 4 bits quantise a mixture's experts alone."""
    dtype, _, blocks = row["weight_dtype"].partition("-")
    stated = json.loads((folder / "configs" / row["config"] / "config.json").read_text())
    has_experts = any("expert" in key for key in (*stated, *stated.get("text_config", ())))
    options = {
        "dtype": dtype,
        "block_scales": bool(blocks),
        "experts_only": has_experts and dtype.endswith("4"),
    }
    return options | ({"kv_dtype": row["kv_dtype"]} if row["kv_dtype"] == "fp8" else {})


def _engine(name, version):
    number = re.fullmatch(r"(\d+\.\d+[\d.]*)\w*", "0.6" if version.startswith("V0") else version)
    return f"{name}@{number[1]}" if number else name


@cache
def _trace(path):
    """What earlier prompts could have cached is taken to be one prefix."""
    copy = Path(SCRATCH.name, path.name)
    lines = (
        f"{row['arrival_s']},{row['input_tokens']},{row['output_tokens']},"
        f"p,{row.get('shared_prefix_tokens') or 0}\n"
        for row in read_rows(path)
    )
    copy.write_text("arrival_s,input_tokens,output_tokens,prefix_id,prefix_tokens\n" + "".join(lines))
    return copy


def _load(row, folder):
    if row["load"] == "trace":
        return {"requests_file": _trace(folder / row["trace"])}
    low = float(row["length_low"] or 1)
    load = {
        key: (max(round(low * float(row[key])), 1), round(float(row[key])))
        for key in ("input_tokens", "output_tokens")
    }
    if row["requests"]:
        load["requests"] = int(row["requests"])
    if row["load"] == "closed":
        load["concurrency"] = int(row["concurrency"])
    return load | ({"rate": float(row["request_rate"])} if row["load"] == "rate" else {})


def question_of(row, folder):
    """The target and the options."""
    options = {name: read(row[key]) for key, (name, read) in SETTINGS.items() if row.get(key)} | _types(
        row, folder
    )
    if "load" in row:
        options |= {"engine": _engine(row["engine"], row["engine_version"])} | _load(row, folder)
        if options.get("max_num_seqs", 0) > options.get("max_num_batched_tokens", 2**30):
            del options["max_num_seqs"]  # other engines than vLLM allow that, and it then binds nothing
        return f"{row['gpus']}x{row['gpu']}", options
    options |= {
        "engine": _engine("vllm", row["vllm_version"]),
        "input_tokens": 16,
        "output_tokens": 2,
        "requests": 1,
    }
    return f"{options['tp'] * options['pp']}x{row['gpu']}", options


def serve(row, folder):
    on, options = question_of(row, folder)
    return forerun.serving(model_of(folder, row["config"]), on, **options)
