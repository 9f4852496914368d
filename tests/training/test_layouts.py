"""`forerun recommend --mode train`, against brute force over `predict`; and layouts in sweeps and diffs."""

import json
import re
import shlex
from dataclasses import replace
from itertools import product

import pytest

import forerun
from benchmarks.language_models import SMALL, saved
from forerun.errors import InputError
from forerun.hardware.network import LargeCluster, usual_tiers
from forerun.hardware.targets import named_device
from forerun.layouts.search import Search

transformers = pytest.importorskip("transformers")
pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")

LAYERS, BATCH, GIB = 4, 8, 2**30
DIMS = {"batch": BATCH, "seq": 4096}
FLAGS = ("--mode", "train", "--dim", f"batch={BATCH}", "--dim", "seq=4096")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Of 0.9 billion parameters."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "head_dim": 128}
    sizes |= {"num_key_value_heads": 2, "num_hidden_layers": LAYERS, "max_position_embeddings": 8192}
    sizes |= {"vocab_size": 16384, "tie_word_embeddings": False, "dtype": "bfloat16"}
    return saved(SMALL["llama"] | sizes, tmp_path_factory.mktemp("llama"))


def cards(count, gib):
    device = named_device("a100-sxm-80gb")
    device = replace(device, memory=round(gib * GIB) + device.reserved)
    return LargeCluster([device], size=count, tiers=usual_tiers(device))


def recommend(model, on, **options):
    return forerun.recommend(model, on, mode="train", **{"dims": DIMS} | options)


def brute_force(model, on, engine, every):
    """The least time of each layout that fits, fastest first."""
    workload, best = forerun.load(model, mode="train", dims=DIMS, engine=engine), {}
    for settings in every:
        try:
            prediction = forerun.predict(workload, on, **settings)
        except InputError:
            continue
        if prediction.fits:
            kind = (*prediction.training.layout.values(), settings.get("loss"))
            best[kind] = min(best.get(kind, prediction.latency_ns), prediction.latency_ns)
    return sorted(best.values())


def recomputations(counts):
    return [{}, {"recompute": "full"}, *({"recompute": "full", "recompute_layers": n} for n in counts)]


def test_megatrons_layouts_are_those_of_brute_force(model):
    every = [
        {"tp": tp, "pp": pp, "virtual_stages": chunks, "micro_batch": size} | again
        for tp, (pp, chunks), size in product((1, 2), ((1, 1), (2, 1), (2, 2), (2, 3), (4, 1)), (1, 2))
        for again in recomputations(range(pp * chunks, LAYERS, pp * chunks))
    ]
    on, fixed = cards(4, 7.4), {"cp": 1, "zero": 1, "overlap": "dp"}
    expected = brute_force(model, on, "megatron", [each | fixed for each in every])
    choices = recommend(model, on, engine="megatron", **fixed).choices
    assert [each.latency_ns for each in choices] == expected[:3]
    assert any("recompute" in each.settings for each in choices)


def test_fsdps_layouts_are_those_of_brute_force(model):
    every = [
        {"cp": cp, "zero": zero, "micro_batch": size} | again
        for cp, zero, size in product((1, 2, 4), (2, 3), (1, 2, 4, 8))
        if size <= 2 * cp
        for again in [*recomputations((1, 2)), {"recompute": "selective"}]
    ]
    on = cards(4, 8.5)
    expected = brute_force(model, on, "fsdp", every)
    choices = recommend(model, on, engine="fsdp", tp=1, pp=1).choices
    assert [each.latency_ns for each in choices] == expected[:3]


def test_one_card_recomputes_only_as_many_layers_as_it_must(model):
    on, every = (
        cards(1, 10),
        [{"micro_batch": n} | again for n in (1, 2) for again in recomputations((1, 2, 3))],
    )
    (best,) = recommend(model, on, loss="chunked").choices
    assert [best.latency_ns] == brute_force(model, on, "eager", [e | {"loss": "chunked"} for e in every])
    count = best.settings["recompute_layers"]
    assert best.steps == [
        "a micro-batch of 1, accumulated 8 times",
        "a chunked loss",
        f"full recomputation in {count} of 4 layers",
    ]
    assert not best.changes_training

    # The launch runs in transformers, on a small model of as many layers.
    small = transformers.AutoConfig.for_model(**SMALL["llama"] | {"num_hidden_layers": LAYERS})
    names = {"model": transformers.AutoModelForCausalLM.from_config(small), "TrainingArguments": dict}
    names["GradientCheckpointingLayer"] = transformers.GradientCheckpointingLayer
    exec(best.launch.partition("\n")[2], names)
    assert sum(layer.gradient_checkpointing for layer in names["model"].model.layers) == count
    assert names["arguments"].keys() <= transformers.TrainingArguments.__dataclass_fields__.keys()
    assert names["arguments"]["gradient_accumulation_steps"] == BATCH


def test_no_bound_is_above_its_simulation(model, monkeypatch):
    ratios, simulate = [], Search._step_ns

    def checking(search, trial):
        if time_ns := simulate(search, trial):
            needs = search._bounds.needs(trial.shares, trial.policies)
            ratios.append(search._bounds.least_time_ns(needs, trial.candidate.plan) / time_ns)
        return time_ns

    monkeypatch.setattr(Search, "_step_ns", checking)
    for engine in ("megatron", "fsdp"):
        recommend(model, "16xl40s", engine=engine, cp=1, micro_batch=1, dims={"batch": 32, "seq": 2048})
    assert len(ratios) > 10 and 0.9 < max(ratios) <= 1


def test_what_changes_the_training_comes_only_when_nothing_else_fits(model):
    result = recommend(model, cards(1, 4), loss="chunked", micro_batch=1)
    assert [(each.settings["lora"], each.settings.get("dtype")) for each in result.choices] == [
        (16, None),
        (16, "int4"),
    ]
    assert all(each.changes_training for each in result.choices)
    assert "only if the training is changed" in " ".join(str(result).split())
    assert "load_in_4bit=True" in result.choices[1].launch and "LoraConfig(r=16" in result.choices[1].launch


def test_the_arguments_give_each_choice_again_and_the_cheapest_is_first(cli, model):
    where = "--on", "4xh100-sxm", "--on", "l40s", "--price", "h100-sxm=9", "--price", "l40s=0.5"
    flags = *FLAGS, *where, "--cp", 1, "--pp", 1, "--micro-batch", 1, "--tokens", "1B"
    choices = cli("recommend", model, *flags, "--json").json["choices"]
    assert [(each["devices"], each["cost_per_hour"]) for each in choices] == [(1, 0.5)] * 2 + [(4, 36)] * 2
    assert [each["cost"] for each in choices] == sorted(each["cost"] for each in choices)
    for choice in choices:
        again = cli(*choice["arguments"], "--json").json
        assert again["fits"] and again["latency_ns"] == choice["latency_ns"]
        assert again["training"]["memory"]["allocated_bytes"] == choice["peak_bytes"]
        assert again["training"]["cost"] == choice["cost"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"engine": "megatron", "pp": 2, "virtual_stages": 3, "recompute": "selective"},
            "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 "
            "--num-virtual-stages-per-pipeline-rank 3 --account-for-embedding-in-pipeline-split "
            "--account-for-loss-in-pipeline-split --micro-batch-size 1 --global-batch-size 8 "
            "--seq-length 4096 --bf16 --sequence-parallel --use-distributed-optimizer --overlap-grad-reduce "
            "--overlap-param-gather --cross-entropy-loss-fusion --recompute-granularity selective",
        ),
        (
            {"engine": "fsdp", "pp": 1, "zero": 3, "shard_size": 2, "recompute": "full", "optim": "lion"},
            "--parallelism.data_parallel_shard_degree 2 --parallelism.data_parallel_replicate_degree 2 "
            "--parallelism.tensor_parallel_degree 2 --parallelism.fsdp_reshard_after_forward default "
            "--training.local_batch_size 1 --training.global_batch_size 8 --training.seq_len 4096 "
            "--activation_checkpoint.mode full  # with no setting here for --optim lion",
        ),
    ],
)
def test_the_launch_is_in_the_engines_terms(model, options, expected):
    (choice,) = recommend(model, "8xh100-sxm", tp=2, cp=1, micro_batch=1, overlap="dp", **options).choices
    assert choice.launch == expected


def test_the_summary_leads_with_the_answer(cli, model):
    lines = cli("recommend", model, *FLAGS, "--on", "2xh100-sxm", "--cp", 1).out.splitlines()
    assert lines[0].startswith("Train ") and len(lines) <= 24
    assert shlex.split(lines[-1])[:3] == ["forerun", "predict", model]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--dp", 3), "does not divide among 3 data-parallel copies; try --dim batch=9"),
        (("--tp", 3), "try --tp 2"),
        (("--ep", 2, "--tp", 1, "--cp", 1), "--ep needs routed experts"),
        (("--rate", 3), "--rate is for serving"),
    ],
)
def test_what_cannot_be_gets_one_line(cli, model, flags, message):
    result = cli("recommend", model, *FLAGS, "--on", "4xl4", *flags)
    assert result.status == 2 and message in result.err and result.err.count("\n") == 1


def test_flags_for_training_need_the_mode(cli, model):
    assert "--lora is for a training step" in cli("recommend", model, "--on", "l4", "--lora", 8).err


def test_when_nothing_fits_the_line_names_the_nearest_that_does(cli, model):
    flags = *FLAGS, "--on", "2xt4", "--engine", "megatron"
    result = cli("recommend", model, *flags, "--micro-batch", 8, "--recompute", "none", "--tp", 1, "--cp", 1)
    assert result.status == 2 and "without your --tp --cp --micro-batch --recompute," in result.err
    nearest = re.search(r"with --engine megatron (.*)", result.err)[1]
    assert cli("predict", model, *flags, *nearest.split(), "--json").json["fits"]


def test_a_sweep_takes_the_flags_of_training(cli, model):
    flags = *FLAGS[:2], "--dim", "batch=512", *FLAGS[4:], "--on", "512xh100-sxm", "--engine", "megatron"
    flags += "--micro-batch", 1, "--recompute", "full", "--json"
    rows = cli("sweep", model, *flags, "--tp", "1,2", "--workers", 1).json["rows"]
    alone = [cli("predict", model, *flags, "--tp", tp).json["latency_ns"] for tp in (1, 2)]
    assert [row["latency_ns"] for row in rows] == alone


def test_a_diff_takes_the_layout_from_a_saved_prediction(cli, model, write):
    flags = *FLAGS[:2], "--dim", "batch=512", *FLAGS[4:], "--on", "512xh100-sxm", "--engine", "megatron"
    old = cli("predict", model, *flags, "--tp", 2, "--pp", 2, "--cp", 2, "--recompute", "full", "--json").json
    path = write("old.json", json.dumps(old))
    same = cli("diff", path, model, "--json").json["latency_ns"]
    assert same["old"] == same["new"] == old["latency_ns"]
    faster = cli("diff", path, model, "--recompute", "none", "--json").json["latency_ns"]
    assert faster["new"] < faster["old"]
    wider = cli("diff", path, model, "--on", "1024xh100-sxm").words
    assert "on 512 x h100-sxm" in wider and "on 1024 x h100-sxm" in wider and "not comparable" in wider


def test_the_launch_makes_the_adapters_that_were_priced(model, tmp_path):
    fixed = {"loss": "fused", "micro_batch": 1}
    (choice,) = recommend(model, "l4", lora=8, dtype="int4", **fixed).choices
    assert "autocast_adapter_dtype=False" in choice.launch
    assert "bnb_4bit_compute_dtype='bfloat16'" in choice.launch and "'float16'" not in choice.launch
    (tmp_path / "adapter_config.json").write_text('{"r": 8, "target_modules": ["q_proj"]}')
    (choice,) = recommend(model, "l4", lora=str(tmp_path), **fixed).choices
    assert f"PeftModel.from_pretrained(model, {str(tmp_path)!r}, is_trainable=True)" in choice.launch


def test_a_summary_says_how_its_rows_differ(cli, model):
    flags = ("--on", "2xh100-sxm", "--lora", 8, "--zero", 3, "--engine", "fsdp")
    rows = re.findall(r"^row \d +(.*)", cli("recommend", model, *FLAGS, *flags).out, re.MULTILINE)
    assert len(set(rows)) == 2
