"""PEFT folders, refusals, and choices that change nothing."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import forerun
from forerun.estimate.training.planning import plan_of
from forerun.graph.builder import graph_of
from forerun.hardware.network import Fleet
from forerun.hardware.targets import load_cluster


@pytest.fixture
def adapter(llama, write):
    """Saved by an editor on Windows."""

    def save(**fields):
        fields = {"peft_type": "LORA", "base_model_name_or_path": llama.name[3:], "r": 4} | fields
        text = json.dumps(fields, indent=2).replace("\n", "\r\n")
        return write("adapter_config.json", text.encode("utf-8-sig")).parent

    return save


@pytest.mark.parametrize(
    ("fields", "trained"),
    [
        ({"target_modules": ["q_proj", "v_proj"]}, 4 * 4 * (128 + 96)),
        ({"target_modules": r".*layers\.[0-2]{1,1}\..*\.(q|up)_proj"}, 4 * 3 * (128 + 240)),
        ({"target_modules": "all-linear", "exclude_modules": ["mlp", "absent"]}, 4 * 4 * 2 * (128 + 96)),
        ({"target_modules": ["o_proj"], "layers_to_transform": [1, 3]}, 4 * 2 * 128),
        ({"target_modules": ["o_proj"], "modules_to_save": ["lm_head", "score"]}, 4 * 4 * 128 + 256 * 64),
    ],
    ids=str,
)
def test_a_peft_folder_says_what_trains(llama, adapter, fields, trained):
    assert forerun.predict(llama, "l4", lora=adapter(**fields)).training.trained_parameters == trained


def test_a_peft_folder_names_its_model_and_keeps_what_peft_keeps(llama, adapter, cli):
    folder = adapter(target_modules=["q_proj", "o_proj"], modules_to_save=["lm_head"])
    sizes = ["--mode", "train", "--on", "l4", "--dim", "batch=8", "--dim", "seq=64", "--json"]
    found = cli("predict", f"hf:{folder}", *sizes).json["training"]
    assert found == cli("predict", llama.name, "--lora", folder, *sizes).json["training"]
    plain = forerun.predict(llama, "l4", lora=4, lora_targets="q,o", trainable="lm_head").training.memory
    adapters, head, inputs = 4 * 8 * 128, 256 * 64, 8 * 8 * 64 * 64
    assert found["memory"]["weight_bytes"] - plain.weight_bytes == 2 * adapters + 2 * head
    # Each saves its input in float32. That of o_proj is also attention's result, and so is kept as well.
    more = found["memory"]["activation_bytes"] - plain.activation_bytes
    assert more == pytest.approx(inputs * (2 + 4) / 2, rel=0.1)


def test_a_tied_head_is_known_by_its_own_name(gpt):
    assert forerun.predict(gpt, "l4", trainable="lm_head").training.trained_parameters == 256 * 64


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "only LoRA"),
        ({"target_modules": "("}, "regular"),
    ],
)
def test_adapters_that_are_not_modelled_are_refused(llama, adapter, fields, message):
    with pytest.raises(forerun.InputError, match=message):
        forerun.load(llama, lora=adapter(**{"target_modules": ["q_proj"]} | fields))


_SIZES = st.sampled_from([None, None, 1, 2, 3, 4, 6, 16])
_FLAGS = ("tp", "cp", "pp", "dp", "ep", "micro_batch", "shard_size", "virtual_stages")


@settings(max_examples=150)
@given(st.fixed_dictionaries(dict.fromkeys(_FLAGS, _SIZES)), st.sampled_from([1, 6, 8, 24]), st.data())
def test_a_refusal_names_a_layout_that_can_be(llama, mixtral, sizes, devices, data):
    model, fleet = data.draw(st.sampled_from([llama, mixtral])), Fleet.of(load_cluster(f"{devices}xl4"))
    dims = {"batch": data.draw(st.sampled_from([1, 7, 12, 64, 2**20])), "seq": 66}
    engine = data.draw(st.sampled_from(["megatron", "megatron@3"]))

    def planned():
        bindings = replace(model.bindings, engine=engine, zero=1, dims=dims, **sizes)
        return plan_of(replace(model, bindings=bindings), fleet)

    try:
        plan = planned()
    except forerun.InputError as error:
        advice = str(error).partition("; try ")[2]
        dims |= {name: int(size) for name, size in re.findall(r"--dim (\w+)=(\d+)", advice)}
        sizes |= {name.replace("-", "_"): int(size) for name, size in re.findall(r"--(\S+) (\d+)", advice)}
        plan = planned()
    assert plan.layout.devices <= devices
    assert plan.layout.dp * plan.recipe.micro_batch * plan.micro_batches == dims["batch"]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--on 6xl4 --tp 4", "--tp 2 --dim batch=9"),
        ("--on 2xl4 --micro-batch 3", "--micro-batch 2"),
        ("--on 8xl4 --pp 8 --micro-batch 2", "--pp 4"),
    ],
)
def test_a_refusal_is_one_line_whose_advice_works(llama, cli, flags, advice):
    command = ["predict", llama.name, "--mode", "train", "--dim", "seq=64", *flags.split()]
    assert cli(*command, "--dim", "batch=8").error.endswith(f"; try {advice}")
    batch = [] if "batch=" in advice else ["--dim", "batch=8"]
    assert cli(*command, *batch, *advice.split()).status == 0


def test_a_layout_drops_no_change_to_the_graph(llama):
    step = forerun.load(llama, dp=2)
    other = graph_of(
        replace(n, op=replace(n.op, type="gelu")) if n.op.type == "silu" else n for n in step.graph
    )
    with pytest.raises(forerun.InputError, match="would lose the changes"):
        forerun.predict(step.with_graph(other), "2xl4")
    with pytest.raises(forerun.InputError, match="placed already; leave out --dp"):
        forerun.predict(step.with_graph(step.graph.with_devices({step.graph.names[0]: "l4:1"})), "2xl4")


def test_a_choice_that_changes_nothing_says_so(module):
    options = {
        "schedule": "gpipe",
        "gradient_dtype": "bfloat16",
        "attention": "unfused",
        "master_weights": True,
    }
    warnings = forerun.predict(module, "l4", **options).warnings
    assert {each.split(" changes nothing")[0][2:].replace("-", "_") for each in warnings} == options.keys()
