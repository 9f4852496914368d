"""Plans for exported programs and `hf:` models, held against `predict` and against torch's own modules."""

import shutil

import pytest

import forerun
from benchmarks.language_models import SMALL, saved
from forerun.optimizers.interface import figure
from forerun.search import GOALS
from tests.optimizing.networks import document_of, pair_of_cpus

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

LLAMA = SMALL["llama"]
DIMS = {"batch": 2, "seq": 16}


class Branches(torch.nn.Module):
    """Each branch goes through a wide tensor, and one is changed in place after another has read it."""

    def __init__(self):
        super().__init__()
        self.ups = torch.nn.ModuleList(torch.nn.Linear(8, 512) for _ in range(3))

    def forward(self, x):
        wide = [up(x) for up in self.ups]
        slow = (wide[0] * wide[1].sin().cos().exp()).sum(1)
        wide[0].add_(1)
        return wide[0].sum(1).sin().cos().exp().sin().cos().exp() + slow + wide[2].sum(1)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(LLAMA, tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("goal", GOALS)
def test_a_program_in_the_plans_order_gives_the_same_result(cli, tmp_path, goal):
    module, x = Branches(), torch.randn(64, 8)
    exported = torch.export.export(module, (x,))
    torch.export.save(exported, path := tmp_path / "model.pt2")
    cluster = pair_of_cpus()
    plan = forerun.optimize(exported if goal == "memory" else path, cluster, goal=goal, iterations=1000)
    assert plan.after < plan.before == figure(forerun.predict(path, cluster), goal)
    waiting_for_python = forerun.optimize(path, "2xl4", goal=goal, iterations=1000)
    assert set(waiting_for_python.placement.values()) == {"l4:0"}
    plan.save(tmp_path / "plan")
    assert figure(forerun.predict(tmp_path / "plan"), goal) == plan.after
    assert "name the nodes of the exported program" in cli("run", tmp_path / "plan").error

    program = exported.module()
    nodes = {node.name: node for node in program.graph.nodes}
    for name in plan.order:
        nodes["output"].prepend(nodes[name])
    program.recompile()
    assert torch.equal(program(x), module(x))


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize("mode", ["prefill", "train"])
def test_a_language_model_starts_from_predict_and_keeps_its_order(llama, tmp_path, mode, goal):
    cluster = "2xl4" if mode == "prefill" else pair_of_cpus()
    options = {"mode": mode, "dims": DIMS, "dtype": "float32"}
    plan = forerun.optimize(llama, cluster, goal=goal, iterations=200, **options)
    assert 0 < plan.lower_bound <= plan.after <= plan.before
    assert plan.before == figure(forerun.predict(llama, cluster, **options), goal)
    plan.save(tmp_path / "plan")
    read = forerun.predict(tmp_path / "plan")
    assert figure(read, goal) == figure(forerun.predict(plan.workload), goal) == plan.after
    alone = forerun.predict(llama, forerun.Cluster(plan.workload.cluster.devices[:1]), **options)
    (own_order,) = (device.order for device in alone.devices.values())
    for device in read.devices.values():
        assert list(device.order) == sorted(device.order, key=own_order.index)


def test_layers_that_fit_on_one_device_stay_there_for_latency(llama):
    plan = forerun.optimize(llama, "2xl4", dims=DIMS, iterations=200)
    assert (plan.after, plan.optimal) == (forerun.predict(llama, "l4", dims=DIMS).latency_ns, True)
    assert len(set(plan.device_map.values())) == 1


def test_layers_on_a_cpu_beside_a_gpu_are_pointed_out(llama):
    cpu, gpu = (forerun.Device(kind, kind, {"float32": 1e9}, 1e10) for kind in ("cpu", "gpu"))
    cluster = forerun.Cluster([cpu, gpu], [forerun.Link(bandwidth=1e10)])
    plan = forerun.optimize(llama, cluster, goal="throughput", dims=DIMS, iterations=200)
    assert set(plan.device_map.values()) == {"cpu", 0}
    assert any("computes on the CPU" in note for note in plan.notes)


@pytest.fixture
def slow_gpus(write):
    """On real ones, so small a model waits for Python, and a second device gains nothing."""
    return write("slow.toml", '[[device]]\nlike = "l4"\ncount = 2\nbandwidth = "10 MB/s"')


def test_a_head_with_weights_of_its_own_stays_with_the_tied_one(tmp_path, slow_gpus):
    source = saved(SMALL["bert"], tmp_path)
    plan = forerun.optimize(source, slow_gpus, goal="throughput", dims=DIMS, iterations=200)
    assert (
        plan.device_map["cls"]
        == plan.device_map["bert.embeddings"]
        != plan.device_map["bert.encoder.layer.1"]
    )


def test_a_language_plan_gives_a_device_map_and_needs_nothing_outside_it(cli, tmp_path, slow_gpus):
    source, folder = saved(LLAMA, tmp_path / "llama"), tmp_path / "plan"
    flags = ("--on", slow_gpus, "--goal", "throughput", "--dim", "batch=2", "--dim", "seq=16")
    finished = cli("optimize", source, *flags, "--iterations", 200, "-o", folder)
    assert "1: model.layers.1, model.norm" in finished.words
    assert "lm_head beside model.embed_tokens" in " ".join(finished.out.split())
    shutil.rmtree(tmp_path / "llama")

    device_map = document_of(folder)["device_map"]
    assert device_map == {"model.layers.1": 1, "model.norm": 1} | dict.fromkeys(
        ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "lm_head"), 0
    )
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**LLAMA))
    assert device_map.keys() <= dict(model.named_modules()).keys()
    assert all(sum(name.startswith(f"{key}.") for key in device_map) == 1 for name in model.state_dict())

    decoding = cli(
        "predict", folder, "--mode", "decode", "--dim", "seq=1", "--dim", "context=9", "--json"
    ).json
    assert {node["device"] for node in decoding["nodes"] if "layers.1/mlp" in node["layer"]} == {"l4:1"}
    assert "device_map" in cli("run", folder).error
    assert "not for hf:" in cli("optimize", folder, "--optimizer", "cse").error
