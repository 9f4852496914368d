import pytest

from forerun import Device, work
from forerun.hardware.architectures import architecture_of
from forerun.hardware.catalogue import entries, short_name, with_float16_sums

GPUS = [name for name, entry in entries().items() if entry.device.kind == "gpu"]


@pytest.mark.parametrize("name", GPUS)
def test_a_card_has_rates_for_the_types_that_its_architecture_multiplies(name):
    device = entries()[name].device
    architecture = architecture_of(device)
    fast = {dtype for dtype, rate in device.flops.items() if rate >= 1.99 * device.flops["float32"]}
    assert architecture.maker
    assert set(architecture.matrix_types) - {"int4", "tf32"} <= set(device.flops)
    assert fast <= set(architecture.matrix_types) or name == "p4"  # which has a dot product of int8


@pytest.mark.parametrize("name", [name for name in GPUS if name != "h20"])
def test_the_float32_rate_is_that_of_64_or_128_lanes_in_each_core(name):
    device = entries()[name].device
    lanes = device.flops["float32"] / 2 / device.cores / device.frequency
    assert min(abs(lanes / whole - 1) for whole in (64, 128)) < 0.03


@pytest.mark.parametrize(
    ("stated", "name"),
    [("8.9", "ada"), ("sm_90a", "hopper"), ("10.3", "blackwell"), ("Turing", "turing"), ("gfx942", "cdna3")],
)
def test_an_architecture_can_be_spelled_in_the_usual_ways(stated, name):
    assert architecture_of(Device("mine", "gpu", architecture=stated)).name == name


def test_without_an_architecture_the_rates_tell_whether_there_are_tensor_cores():
    assert architecture_of(Device("a", "gpu", {"float32": 1e13, "float16": 1e13})).matrix_types == ()
    assert architecture_of(Device("b", "gpu", {"float32": 1e13, "float16": 8e13})).matrix_types == (
        "float16",
    )


@pytest.mark.parametrize(("name", "gain"), [("rtx-3090", 2), ("rtx-4090", 2), ("rtx-5090", 2), ("l40s", 1)])
def test_only_geforce_cards_are_faster_with_float16_sums(name, gain):
    device = entries()[name].device
    assert with_float16_sums(device).flops["float16"] / device.flops["float16"] == pytest.approx(gain, 0.01)


@pytest.mark.parametrize(
    ("reported", "name"),
    [("NVIDIA A10G", "a10g"), ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada"), ("NVIDIA H20", "h20")],
)
def test_a_drivers_name_leads_to_the_entry(reported, name):
    assert short_name(reported) == name in entries()


def test_experts_count_only_the_rows_and_weights_that_are_routed():
    layer = work.Experts(tokens=2, top_k=2, experts=8, hidden=10, intermediate=20)
    assert layer.matrix_flops == 4800
    assert (
        layer.active_experts == 3.5
    )  # the second token finds each of its two among the first's one time in four
