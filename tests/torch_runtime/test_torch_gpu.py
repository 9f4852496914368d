"""`calibrate`, `predict` and `compare` for a GPU: on an imaginary one, and on a real one if it is there."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest

import forerun
from forerun import files
from forerun.errors import InputError
from forerun.hardware.catalogue import Gpu, entries
from forerun.runtimes.child import Child
from tests.onnx_format.small_models import parse

torch = pytest.importorskip("torch")
nn = torch.nn
A100, UNLISTED = "a100-sxm-80gb", Gpu("NVIDIA RTX A5000", 47 << 30)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.mix(self.norm(x)).view(*x.shape[:2], -1, 64).transpose(1, 2)
        attended = nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return x + self.down(nn.functional.gelu(self.up(x))), attended


class Stack(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(3))

    def forward(self, x):
        attended = []
        for block in self.blocks:
            x, heads = block(x)
            attended.append(heads)
        return x, attended


def transformer(batch, length, width, dtype=torch.float32, device="meta"):
    with torch.device(device):
        return Stack(width).to(dtype), torch.ones(batch, length, width, dtype=dtype)


def pictures():
    with torch.device("meta"):
        layers = nn.Conv2d(3, 64, 7, 2, 3), nn.ReLU(), nn.Conv2d(64, 128, 3, 2, 1), nn.Conv2d(128, 256, 1)
        return nn.Sequential(*layers), torch.ones(32, 3, 224, 224)


@contextmanager
def plugged_in(gpu=None):
    """What a child process would do is done in this one, where the imaginary GPU is."""
    from tests.torch_runtime.imaginary_gpu import ImaginaryGpu

    imaginary, threads = ImaginaryGpu(), torch.get_num_threads()
    imaginary.gpu = gpu or imaginary.gpu

    def call(self, function, *arguments):
        with imaginary:
            return function(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("forerun.runtimes.torch.devices.Cuda", lambda name: imaginary)
        patch.setattr(Child, "call", call)
        yield imaginary
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, plugged_in():
        patch.setenv("FORERUN_HOME", str(home := tmp_path_factory.mktemp("home")))
        forerun.calibrate("torch", provider="cuda", duration=0.01)
    (path,) = home.glob("calibrations/*")
    return path


@pytest.fixture
def home(tmp_path, monkeypatch):
    forerun.load_cluster("local")
    shutil.copy(files.home() / "local.json", tmp_path)
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path))
    (tmp_path / "calibrations").mkdir()
    return tmp_path / "calibrations"


@pytest.fixture(scope="module")
def small():
    module, x = transformer(1, 8, 64, device="cpu")
    return forerun.load(module, example_inputs=x)


@pytest.mark.parametrize(
    ("reported", "listed"),
    [
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H200", "h200-sxm"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie-80gb"),
        ("A100-SXM4-40GB", "a100-sxm-40gb"),
        ("Tesla V100-SXM2-32GB", "v100-sxm-32gb"),
        ("Tesla T4", "t4"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("AMD Instinct MI300X", "mi300x"),
        ("NVIDIA H200 NVL", None),
        ("NVIDIA A10G", "a10g"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_a_gpu_is_known_by_its_whole_name(reported, listed):
    device = Gpu(reported, 1000).as_device()
    assert (device.like, device.memory, device.kind) == (listed, 1000, "gpu")
    assert device.flops == (entries()[listed].device.flops if listed else {})


def test_the_file_names_the_gpu_and_parts_the_hosts_time_from_its_own(calibration):
    from tests.torch_runtime.imaginary_gpu import HOST_NS, LAUNCH_NS

    made = json.loads(calibration.read_bytes())
    assert (calibration.name, made["provider"]) == (f"torch-{A100}.json", "cuda")
    curve = made["threads"]["1"]["curves"]["simple"]
    assert (curve["host_ns"], curve["ns_per"]["call"]) == (HOST_NS, pytest.approx(LAUNCH_NS, rel=0.05))


@pytest.mark.parametrize(
    "make",
    [
        lambda: transformer(1, 16, 256),  # waits for the host
        lambda: transformer(4, 1, 4096, torch.bfloat16),  # for memory
        lambda: transformer(8, 1024, 2048, torch.float16),  # for arithmetic
        lambda: transformer(1, 128, 512),  # for the host and the GPU in turn
        pictures,
    ],
)
def test_single_ops_predict_a_whole_run(calibration, make):
    from tests.torch_runtime.imaginary_gpu import ImaginaryGpu

    module, x = make()
    prediction = forerun.predict(module, A100, example_inputs=x, costs=calibration)
    assert {node.basis for node in prediction.nodes} == {"calibrated"}
    assert prediction.latency_ns == pytest.approx(ImaginaryGpu().latency_ns(module, x), rel=0.15)


def test_a_calibration_serves_its_own_gpu_alone(calibration, home, small):
    shutil.copy(calibration, home)
    device = entries()[A100].device
    faster = replace(device, bandwidth=2 * device.bandwidth)
    used = [forerun.predict(small, on).cost_model for on in (A100, "a100-pcie-80gb", faster, "local")]
    assert used == ["calibrated", "gpu", "gpu", "roofline"]
    assert forerun.predict(small, A100, tf32=True).cost_model == "gpu"
    for other in ("l4", "local", replace(entries()["l4"].device, calibration=calibration)):
        with pytest.raises(InputError, match=f"of NVIDIA A100-SXM4-80GB, which .* is not; .* --on {A100}"):
            forerun.predict(small, other, costs=calibration if isinstance(other, str) else "auto")


def test_compare_predicts_for_the_gpu_that_ran(calibration, home, small):
    def compare(gpu=None):
        with plugged_in(gpu):
            comparison = forerun.compare(small, provider="cuda", steps=3)
        ((name, device),) = comparison.measured.devices.items()
        assert list(comparison.predicted.devices) == [name]
        assert device.peak_bytes - device.persistent_bytes == 8 * 64 * 4 + 12345
        return name, device.capacity_bytes >> 30, comparison.predicted.cost_model

    assert compare() == (A100, 79, "gpu")
    with pytest.raises(InputError, match=r"A5000 is neither .* --runtime torch --provider cuda"):
        compare(UNLISTED)
    (home / "torch-rtx-a5000.json").write_text(calibration.read_text().replace("A100-SXM4-80GB", "RTX A5000"))
    assert compare(UNLISTED) == ("rtx-a5000", 47, "calibrated")


def test_a_gpus_profile_is_not_taken_for_another_device(small, tmp_path):
    with plugged_in():
        forerun.measure(small, provider="cuda", steps=3).save(profile := tmp_path / "profile.json")
    others = [forerun.predict(small, on, costs=profile).warnings for on in (A100, "l4")]
    assert [any("those of NVIDIA A100" in each for each in warnings) for warnings in others] == [False, True]
    with pytest.raises(InputError, match="measured on a GPU"):
        forerun.predict(small, costs=profile)


def test_another_runtimes_gpu_is_not_set_beside_a_prediction_for_the_cpu():
    with pytest.raises(InputError, match="does not say which device cuda is"):
        forerun.compare(parse("g (float[3] x) => (float[3] y) { y = Relu (x) }"), provider="cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_real_gpu(home):
    made = forerun.calibrate("torch", provider="cuda", duration=10)
    assert made.gpu == torch.cuda.get_device_name(0)
    module, x = transformer(8, 512, 1024, device="cpu")
    comparison = forerun.compare(module, example_inputs=x, provider="cuda")
    assert {node.basis for node in comparison.predicted.nodes} == {"calibrated"}
    assert -0.5 < comparison.error < 1
    assert comparison.op_types[0].measured_ns > 0
    sizes = comparison.to_dict()
    assert sizes["predicted_peak_bytes"] == pytest.approx(sizes["measured_peak_bytes"], rel=0.25)
