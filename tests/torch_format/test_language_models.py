"""`hf:` models with small configurations, held against real runs and hand calculation."""

import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import forerun
from benchmarks.language_models import LLAMA_70B, SMALL, options_for, really, saved
from forerun.files import home
from forerun.formats import hf
from forerun.formats.hf.checkpoint import Checkpoint
from forerun.formats.hf.setting import setting_of
from forerun.graph.workload import Bindings
from forerun.language.answer import largest_fitting

pytest.importorskip("torch")
pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: saved(configuration, folder / name) for name, configuration in SMALL.items()}


def predicted(source, /, on="l4", *, mode=None, engine=None, dtype=None, **dims):
    return forerun.predict(source, on, costs="roofline", mode=mode, engine=engine, dtype=dtype, dims=dims)


def devices(memory, count=1):
    device = forerun.Device("gpu", "gpu", {"float32": 1e12}, 1e11, memory)
    return forerun.Cluster(device.copies(count), [forerun.Link(bandwidth=1e10)])


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(("llama", mode) for mode in ("prefill", "decode", "train")),
        ("gemma2", "decode"),
        ("deepseek_v3", "decode"),
        ("t5", "decode"),
        ("bert", "prefill"),
        ("resnet", "prefill"),
    ],
)
def test_counts_and_memory_equal_those_of_a_real_run(small, name, mode):
    workload = forerun.load(small[name], **options_for(hf.read(small[name][3:]), mode, 2, 60))
    found = forerun.predict(workload, "local", costs="roofline")
    parameters, cache_bytes, flops, peak_bytes = really(workload)
    assert (found.parameters, found.matrix_flops, found.unknown_ops) == (parameters, flops, [])
    assert found.language_model.memory.cache_bytes == cache_bytes
    assert found.devices["local"].peak_bytes == pytest.approx(peak_bytes, rel=0.1)


def test_llama_70b_by_hand(tmp_path, no_traces_ahead):
    source = saved(LLAMA_70B, tmp_path)
    found = predicted(source, "4xh100-sxm", mode="decode", batch=32, context=1000)
    assert (found.parameters, found.parameter_bytes, found.fits) == (70_553_706_496, 141_107_412_992, True)
    assert found.language_model.memory.cache_bytes == 32 * 1001 * 327_680
    in_products = 80 * (2 * 8192 * 8192 + 2 * 8192 * 1024 + 3 * 8192 * 28672) + 8192 * 128256
    assert found.matrix_flops == 2 * 32 * (in_products + 80 * 2 * 8192 * 1001)
    assert found.latency_ns > 2 * in_products / 3352  # a pipeline reads every weight in turn
    assert "split into a pipeline" in found.notes[0]


def test_a_prompt_gets_one_row_of_logits_and_a_serving_engine_copies_no_cache(small):
    eager, served = (
        predicted(small["llama"], engine=engine, batch=2, seq=50) for engine in ("eager", "serving")
    )
    for found in (eager, served):
        assert sum(node.matrix_flops for node in found.nodes if "lm_head" in node.name) == 2 * 2 * 128 * 500
    assert served.language_model.memory.cache_bytes == eager.language_model.memory.cache_bytes == 102_400
    step = predicted(small["llama"], engine="serving", mode="decode", batch=1, context=1023)
    moved = {node.op: node.bytes for node in step.nodes}
    assert "cat" not in moved
    assert moved["write_cache"] == 2 * 2 * 64 * 4
    assert moved["fused_attention"] == 2 * 1024 * 64 * 4 + 2 * 128 * 4  # two heads, not four


@pytest.mark.parametrize("engine", ["eager", "serving"])
@pytest.mark.parametrize("context", [1, 37, 38, 39, 40, 41, 5000])
def test_a_sliding_window_bounds_the_cache_of_its_own_layers(small, engine, context):
    found = predicted(small["gemma2"], engine=engine, mode="decode", batch=1, context=context)
    assert found.language_model.memory.cache_bytes == 512 * (context + 1 + min(context + 1, 39))


def test_experts_are_all_held_and_only_the_active_ones_read(small):
    expert_bytes = 3 * 128 * 64 * 4
    for tokens, touched in ((1, 2), (500, 8)):
        found = predicted(small["deepseek_v3"], mode="decode", batch=tokens, context=9)
        routed = [node for node in found.nodes if node.op == "_grouped_mm"]
        assert sum(node.matrix_flops for node in routed) == 2 * tokens * 2 * 3 * 128 * 64
        rows = 2 * tokens * (128 + 128 + 64 + 128) * 4
        assert sum(node.bytes for node in routed) == touched * expert_bytes + rows + 2 * 8 * 4


@pytest.mark.parametrize("engine", ["eager", "serving"])
def test_narrow_weights_spare_embeddings_and_norms(small, engine):
    matrices, rest = 2 * (2 * 128 * 128 + 2 * 128 * 64 + 3 * 128 * 320), 500 * 128 + 5 * 128
    rows = 2 * (128 + 64 + 64 + 128 + 320 + 320 + 128)
    expected = {
        "bf16": 2 * matrices,
        "int8": matrices + 2 * rows,
        "INT4": matrices // 2 + 2 * (rows + 2 * 2 * 128),  # the way down has three groups in a row
    }
    for dtype, size in expected.items():
        found = predicted(small["llama"], dtype=dtype, engine=engine, batch=1, seq=4)
        assert (found.parameters, found.parameter_bytes) == (matrices + rest, size + 2 * rest)


@pytest.mark.parametrize("name", ["t5", "deepseek_v3"])
def test_weights_have_the_types_that_from_pretrained_gives_them(small, name, tmp_path):
    from forerun.formats.hf.architecture import build

    (module := build(SMALL[name], "float32")).save_pretrained(tmp_path)
    for dtype in ("float16", "bfloat16"):
        loaded = type(module).from_pretrained(tmp_path, dtype=dtype)
        found = predicted(small[name], dtype=dtype, batch=2, seq=1)
        assert found.parameter_bytes == sum(weight.nbytes for weight in loaded.parameters())


def test_a_dtype_that_is_not_stated_is_the_checkpoints_or_a_guess(tmp_path):
    source = saved(SMALL["bert"] | {"dtype": None}, tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_text("a pointer to a file that was not fetched")
    assert "float32 is a guess" in predicted(source, batch=1, seq=4).warnings[0]
    assert predicted(source, dtype="float32", batch=1, seq=4).warnings == []
    header = json.dumps({"__metadata__": {}, "a": {"dtype": "I64"}, "b": {"dtype": "BF16"}}).encode()
    weights.write_bytes(len(header).to_bytes(8, "little") + header)
    found = predicted(source, batch=1, seq=4)
    assert (found.language_model.dtype, found.warnings) == ("bfloat16", [])


def test_training_holds_gradients_and_two_moments_and_works_three_times_as_much(small):
    forward, step = (predicted(small["llama"], mode=mode, batch=2, seq=30) for mode in ("prefill", "train"))
    memory = step.language_model.memory
    assert (memory.gradient_bytes, memory.optimizer_bytes) == (step.parameter_bytes, 2 * step.parameter_bytes)
    other_logits = 2 * 2 * 29 * 128 * 500
    assert step.matrix_flops == 3 * (forward.matrix_flops + other_logits)


def test_first_token_and_speed_are_the_predictions_of_those_passes(small):
    prompt, step = (
        predicted(small["llama"], batch=3, seq=70),
        predicted(small["llama"], mode="decode", batch=3, context=70),
    )
    for answer in (prompt.language_model, step.language_model):
        assert answer.time_to_first_token_ns == prompt.latency_ns
        assert answer.tokens_per_second == pytest.approx(3e9 / step.latency_ns)


@pytest.mark.parametrize(
    ("mode", "length", "count"), [("decode", "context", 1), ("prefill", "seq", 2), ("train", "seq", 2)]
)
def test_the_largest_sizes_fit_and_the_next_do_not(small, mode, length, count):
    on, dims = devices(12 << 20, count), {"batch": 8, length: 64}
    answer = predicted(small["llama"], on, mode=mode, **dims).language_model
    for dim, largest in (("batch", answer.largest_batch), (length, answer.largest_context)):
        fits = [predicted(small["llama"], on, mode=mode, **dims | {dim: largest + n}).fits for n in (0, 1)]
        assert fits == [True, False]


@given(
    st.integers(0, 10**9),
    st.integers(1, 10**5),
    st.integers(0, 50),
    st.integers(1, 300),
    st.integers(1, 5000),
)
def test_the_search_finds_what_trying_every_size_finds(room, each, square, start, most):
    def excess(size):
        return each * size + square * size * size - room

    expected = max((size for size in range(1, most + 1) if excess(size) <= 0), default=0)
    assert largest_fitting(excess, {0: -room - 7, start: excess(start)}, most) == expected


def test_a_pipeline_keeps_to_unequal_memories_and_the_cache_stays_with_its_layer(tmp_path):
    source = saved(SMALL["llama"] | {"num_hidden_layers": 6}, tmp_path)
    big, little = (
        forerun.Device(name, "gpu", {"float32": 1e12}, 1e11, size << 20)
        for name, size in (("a", 30), ("b", 9))
    )
    on = forerun.Cluster([big, little], [forerun.Link(bandwidth=1e10)])
    found = predicted(source, on, mode="decode", engine="serving", batch=8, context=1000)
    writers = [node.device for node in found.nodes if node.op == "write_cache"]
    assert (found.fits, writers.count("a"), writers.count("b")) == (True, 5, 1)
    assert sum(link.bytes for link in found.links.values()) < 20_000


def test_a_cached_model_needs_neither_torch_nor_transformers_at_any_size(small):
    predicted(small["gemma2"], batch=1, seq=8)
    code = """if True:
        import sys, forerun
        for mode, dims in ("decode", {"batch": 7, "context": 900}), ("prefill", {"batch": 1, "seq": 1}):
            options = dict(mode=mode, dims=dims, dtype="int4", engine="serving")
            forerun.predict(sys.argv[1], "2xl4", **options).to_dict()
        print({"torch", "transformers", "huggingface_hub"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code, small["gemma2"]], text=True) == "set()\n"


def test_a_damaged_cache_is_traced_again(tmp_path):
    source = saved(SMALL["bert"] | {"num_hidden_layers": 1}, tmp_path)
    others = set(home().glob("hf/traces/*/*"))
    before = predicted(source, batch=1, seq=8).flops
    for path in set(home().glob("hf/traces/*/*")) - others:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 4])
    assert predicted(source, batch=1, seq=8).flops == before


def test_the_summary_and_json_speak_of_tokens(cli, small):
    flags = (
        "predict",
        small["llama"],
        "--mode",
        "decode",
        "--dim",
        "batch=4",
        "--dim",
        "context=99",
        "--on",
        "l4",
    )
    text = cli(*flags).out
    for words in (
        "as eager PyTorch runs it",
        "first token",
        "output tokens/s",
        "cache 400 KiB",
        "fits up to",
    ):
        assert words in text
    answer = cli(*flags, "--json").json["language_model"]
    assert (answer["engine"], answer["largest_context"], answer["memory"]["cache_bytes"]) == (
        "eager",
        2047,
        409_600,
    )


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("llama", "", "add --dim seq=N"),
        ("llama", "--mode decode", "add --dim context=N"),
        ("llama", "--dim seq=0", "at least 1"),
        ("llama", "--dim sequence=4", 'no dimension named "sequence"'),
        ("llama", "--dim seq=4 --dtype int3", "the choices are"),
        ("llama", "--dim seq=4 --mode train --dtype int8", "int8 weights cannot be trained"),
        ("llama", "--dim seq=4 --mode train --engine serving", "--mode train needs --engine eager"),
        ("bert", "--dim seq=4 --mode decode", "generates no tokens"),
        ("bert", "--dim seq=513", "at most 512 tokens"),
    ],
)
def test_a_question_that_has_no_answer_is_refused(cli, small, name, flags, message):
    assert message in cli("predict", small[name], *flags.split()).error


@pytest.mark.parametrize(
    ("configuration", "message"),
    [
        ({"model_type": "lama"}, 'did you mean "llama"'),
        (
            {"model_type": "mine", "auto_map": {"AutoModel": "mine.Model"}},
            "its own remote code, which forerun never runs",
        ),
        ({"model_type": "llama", "hidden_size": "wide"}, "cannot build"),
        ({"hidden_size": 8}, 'no "model_type"'),
        # It reads from a tensor how many tokens each expert gets.
        ({"model_type": "jetmoe", "num_hidden_layers": 1}, "export it with torch.export"),
    ],
)
def test_an_architecture_that_cannot_be_traced_says_what_to_do(cli, tmp_path, configuration, message):
    (tmp_path / "config.json").write_text(json.dumps(configuration), encoding="utf-8-sig")
    assert message in cli("predict", f"hf:{tmp_path}", "--dim", "seq=4").error


def test_a_missing_extra_gives_the_install_command(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    source = saved({"model_type": "llama", "vocab_size": 7}, tmp_path)
    assert "pip install 'forerun[torch]'" in cli("predict", source, "--dim", "seq=4").error


def test_activations_are_at_their_own_peak(tmp_path):
    source = saved(LLAMA_70B | {"num_hidden_layers": 12}, tmp_path)
    found = predicted(source, "4xh100-sxm", mode="train", batch=1, seq=4096)
    saved_by_the_mlps = 12 * 4 * 4096 * 28672 * 2
    assert saved_by_the_mlps < found.language_model.memory.activation_bytes < 3 * saved_by_the_mlps


def test_a_longer_cache_is_not_counted_as_activations(small):
    served = predicted(small["llama"], mode="decode", engine="serving", batch=1, context=2000)
    memory = served.language_model.memory
    assert memory.activation_bytes < memory.cache_bytes / 10


def test_prefill_shows_the_speed_of_the_prompt_and_of_what_follows(small, cli):
    found = predicted(small["llama"], batch=2, seq=50)
    assert found.language_model.prompt_tokens_per_second == pytest.approx(100e9 / found.latency_ns)
    text = cli("predict", small["llama"], "--dim", "seq=50", "--on", "l4").out
    assert text.index("prompt tokens/s") < text.index("output tokens/s")


def test_a_sweep_has_the_figures_of_tokens_without_searching(small, cli, monkeypatch):
    answer = predicted(small["llama"], batch=2, seq=50).language_model
    monkeypatch.setattr("forerun.language.answer.largest_fitting", None)
    flags = (
        "sweep",
        small["llama"],
        "--on",
        "l4",
        "--costs",
        "roofline",
        "--dim",
        "batch=2,4",
        "--dim",
        "seq=50",
    )
    row = cli(*flags, "--json").json["rows"][0]
    assert (row["tokens_per_second"], row["time_to_first_token_ns"], row["cache_bytes"]) == (
        answer.tokens_per_second,
        answer.time_to_first_token_ns,
        102_400,
    )
    assert all(words in cli(*flags).out for words in ("1st token", "tokens/s", "100 KiB"))


def test_an_idle_weight_is_held_with_its_block(small):
    graph = forerun.load(small["t5"], mode="decode", dims={"batch": 1, "context": 9, "source": 9}).graph
    assert graph["decoder.block.1.layer.1.EncDecAttention.k.weight"].group == "decoder/block.1"


def test_there_are_no_shapes_to_learn(small, monkeypatch):
    monkeypatch.setattr("forerun.runtimes.shapes.depends_on_data", lambda workload: True)
    monkeypatch.setattr("forerun.runtimes.shapes.runtime_for", None)  # nothing may be run
    assert forerun.predict(small["llama"], "2xl4", static_shapes=False, dims={"batch": 1, "seq": 9}).fits


def test_the_estimator_splits_a_model_as_predict_does(tmp_path):
    sizes = {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    }
    options = {
        "mode": "decode",
        "engine": "serving",
        "dtype": "float32",
        "dims": {"batch": 1, "context": 512},
    }
    workload = forerun.load(saved(LLAMA_70B | sizes, tmp_path), **options)
    estimator = forerun.AnalyticalCostEstimator("2xl4")
    estimator.initialize(workload)
    found = estimator.predict_costs(workload.graph)
    assert (found.fits, list(found.language_model.stages)) == (True, ["l4:0", "l4:1"])  # 30 GiB on two of 22
    assert found.interval_ns == pytest.approx(found.latency_ns / 2, rel=0.05)
    expected = forerun.predict(workload, "2xl4").to_dict()
    assert expected["notes"].pop().startswith("tensor parallelism is more usual")
    assert found.to_dict() == expected


def test_the_estimator_trains_with_the_kernels_of_its_devices(small):
    workload = forerun.load(small["gpt2"], mode="train", dims={"batch": 1, "seq": 9})
    estimator = forerun.AnalyticalCostEstimator("local", costs="roofline")
    estimator.initialize(workload)
    ops = {node.op for node in estimator.predict_costs(workload.graph).nodes}
    assert "native_dropout" in {op.type for op in workload.graph.ops} - ops


def test_another_size_edits_no_graph_again(small, monkeypatch):
    workload = forerun.load(small["llama"], engine="serving", dtype="int4", dims={"batch": 2, "seq": 9})
    afresh = forerun.load(small["llama"], engine="serving", dtype="int4", dims={"batch": 5, "seq": 33})
    monkeypatch.setattr("forerun.passes.editor.Editor", None)
    replayed = forerun.load(workload, dims={"batch": 5, "seq": 33})
    assert str(replayed.graph) == str(afresh.graph) != str(workload.graph)
    assert [op.work for op in replayed.graph.ops] == [op.work for op in afresh.graph.ops]


def test_a_fused_node_can_be_fetched(small):
    options = {"engine": "serving", "dims": {"batch": 2, "seq": 9}}
    name = next(
        node.name for node in forerun.load(small["llama"], **options).graph if node.op.type == "fused_norm"
    )
    assert forerun.predict(small["llama"], "l4", fetches=[name], **options).nodes[-1].name == name


def test_a_rewritten_graph_gets_no_answers_that_are_of_the_original(small):
    workload = forerun.load(small["llama"], dims={"batch": 2, "seq": 9})
    changed = forerun.graph_of(
        replace(node, op=replace(node.op, type="mine")) if node.op.type == "silu" else node
        for node in workload.graph
    )
    answer = forerun.predict(workload.with_graph(changed), "l4").language_model
    assert (answer.tokens_per_second, answer.largest_batch) == (None, None)


def test_a_training_step_knows_its_phases_and_roles(small):
    graph = forerun.load(small["llama"], mode="train", dims={"batch": 1, "seq": 9}).graph
    phases = [node.phase for node in graph if not node.op.implicit]
    assert [phase for phase, _ in groupby(phases)] == ["", "backward", "update"]
    by_role = Counter(role for node in graph for role in node.roles)
    assert by_role["gradient"] == by_role["optimizer"] == phases.count("update") == 2 * 9 + 2


def test_sizes_that_come_from_defaults_are_named(small, tmp_path):
    assert predicted(small["bert"], batch=1, seq=4).warnings == []
    misspelt = {key.replace("hidden_layers", "layers"): size for key, size in SMALL["bert"].items()}
    (warning,) = predicted(saved(misspelt, tmp_path), dtype="float16", batch=1, seq=4).warnings
    assert warning.endswith("defaults of transformers are used: num_hidden_layers 12")


def test_an_infinite_number_is_read_as_transformers_writes_it():
    from forerun.formats.hf.architecture import build

    limit = {"time_step_limit": [0.0, {"__float__": "Infinity"}]}
    sizes = {"hidden_size": 8, "num_heads": 2, "head_dim": 8, "n_groups": 1, "num_hidden_layers": 1}
    assert build({"model_type": "mamba2", **sizes, **limit}, "float32").config.time_step_limit[1] > 1e300


def test_a_decoder_starts_from_one_token_after_its_encoder(small):
    assert predicted(small["t5"], batch=1, source=30).language_model.dims["seq"] == 1
    assert "source alone" in predicted(small["t5"], batch=1, source=30, seq=30).warnings[1]
    with pytest.raises(forerun.InputError, match="add --dim source=N"):
        predicted(small["t5"], batch=1)


def test_decoding_many_tokens_at_once_is_pointed_out(small):
    model = hf.read(small["llama"][3:])
    bindings = Bindings({"batch": 1, "seq": 512, "context": 9}, mode="decode")
    assert (
        "512 new tokens at once" in setting_of(model.name, model.facts, Checkpoint("float16"), bindings)[1][0]
    )


def test_one_trace_decodes_a_recurrent_model_at_any_context(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "vocab_size": 50, "dtype": "float32"}
    source = saved({"model_type": "mamba", **sizes}, tmp_path)
    far = predicted(source, mode="decode", batch=2, context=1_000_000)
    _, cache_bytes, flops, _ = really(forerun.load(source, mode="decode", dims={"batch": 2, "context": 7}))
    assert (far.matrix_flops, far.language_model.memory.cache_bytes, far.warnings) == (flops, cache_bytes, [])
    assert "loops over tokens" in predicted(source, batch=2, seq=23).warnings[0]


def test_a_head_that_the_file_unties_counts_although_the_class_ties_it(tmp_path):
    t5 = {"model_type": "t5", "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    tied, untied = (
        predicted(saved(t5 | {"vocab_size": 50, "tie_word_embeddings": tie}, tmp_path / str(tie)), source=4)
        for tie in (True, False)
    )
    assert untied.parameters - tied.parameters == 50 * 16


def test_eager_decoding_of_llama_8b_is_mostly_assumed_waiting(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    source = saved(LLAMA_70B | sizes | {"num_attention_heads": 32}, tmp_path / "8b")
    prediction = forerun.predict(source, "h100-sxm", mode="decode", dims={"context": 1000})
    kernels_ns = [node.end_ns - node.start_ns for node in prediction.nodes if node.end_ns > node.start_ns]
    assert prediction.interval_ns == 20_000 * len(kernels_ns)
    assert np.median(kernels_ns) < 5000
    waiting = 1 - sum(kernels_ns) / prediction.latency_ns
    assert 0.5 < prediction.share_by_basis["assumed"] == pytest.approx(waiting)
    assert prediction.share_by_bound["host"] == pytest.approx(waiting)
