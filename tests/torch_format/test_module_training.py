"""A training step of a module, held against torch's FLOP counter and the memory of a real step."""

import copy
from types import SimpleNamespace

import pytest

import forerun

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore")


class Classifier(nn.Module):
    """It keeps a tensor in an attribute, as modules with caches do."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 2, 2), nn.BatchNorm2d(32), nn.ReLU(inplace=True))
        self.block = nn.TransformerEncoderLayer(32, 2, 128, dropout=0.1, batch_first=True)
        self.head, self.seen = nn.Linear(32, 10), {}

    def forward(self, pictures, labels):
        self.seen["labels"] = labels
        x = self.block(self.stem(pictures).flatten(2).transpose(1, 2))
        return SimpleNamespace(loss=functional.cross_entropy(self.head(x.mean(1)), labels))


def examples(batch):
    return torch.ones(batch, 3, 16, 16), torch.zeros(batch, dtype=torch.long)


@pytest.fixture(scope="module")
def model():
    return Classifier().eval()


@pytest.fixture(scope="module")
def step(model):
    return forerun.load(model, example_inputs=examples(2), mode="train")


def real_peak(run):
    """Of what the CPU's allocator hands out."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


@pytest.mark.parametrize(("optim", "batch"), [("adamw", 16), ("sgd", 5)])
def test_flops_and_peak_are_those_of_a_real_step(model, step, optim, batch):
    from torch.utils.flop_counter import FlopCounterMode

    real, inputs = copy.deepcopy(model).train(), examples(batch)
    make, how = (
        (torch.optim.SGD, {"momentum": 0.9}) if optim == "sgd" else (torch.optim.AdamW, {"fused": True})
    )
    optimizer = make(real.parameters(), **how)

    def run():
        real(*inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    with FlopCounterMode(display=False) as counter:
        run()
    state = [tensor for each in optimizer.state.values() for tensor in each.values()]
    stored = sum(tensor.nbytes for tensor in (*real.state_dict().values(), *state, *inputs))
    found = forerun.predict(step, "local", costs="roofline", dims={"batch": batch}, optim=optim)
    assert (found.matrix_flops, found.unknown_ops) == (counter.get_total_flops(), [])
    assert found.devices["local"].peak_bytes == pytest.approx(stored + real_peak(run), rel=0.03)


def test_the_module_is_left_as_it_was_and_is_traced_once_for_all_batches():
    model, calls = Classifier().eval(), []
    model.block, model.stem[0] = nn.Identity(), nn.Conv2d(3, 32, 1)
    model.eval().register_forward_pre_hook(lambda module, _: calls.append(module.training))
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    with torch.no_grad():
        step = forerun.load(model, example_inputs=examples(2), mode="train")
    assert forerun.load(step, dims={"batch": 1000}).graph.spec("pictures").shape == (1000, 3, 16, 16)
    assert calls == [True]
    assert not any(part.training or part._forward_hooks for part in model.modules()) and not model.seen
    assert all(now is was and not vars(now) for now, was in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_gpu_runs_fused_attention_and_dropout(step):
    found = forerun.predict(step, "l4")
    assert "samples/s" in found.to_html()
    ops = {node.op for node in found.nodes}
    assert {"_scaled_dot_product_efficient_attention_backward", "native_dropout"} <= ops
    assert found.unknown_ops == []


@pytest.mark.parametrize(("optim", "states", "passes"), [(None, 2, 7), ("SGD", 1, 8)])
def test_frozen_parameters_get_no_gradient_and_no_update(optim, states, passes):
    model = nn.Sequential(nn.Linear(8, 16).requires_grad_(False), nn.Linear(16, 4, bias=False))
    step = forerun.load(model, example_inputs=torch.ones(1, 8), mode="train", optim=optim)
    assert list(step.gradients) == ["1.weight"]
    assert forerun.predict(step, "l4").matrix_flops == 2 * (8 * 16 + 2 * 16 * 4)
    assert [node.op.bytes for node in step.graph if node.phase == "update"] == [passes * 256]
    assert step.graph.spec("1.weight (moments)").bytes == states * 256
    assert "the mean of its outputs" in step.notes[0]


def test_a_module_that_was_loaded_to_infer_can_be_trained():
    loaded = forerun.load(nn.Linear(8, 4, bias=False), example_inputs=torch.ones(3, 8))
    assert forerun.predict(loaded, "l4", mode="train").matrix_flops == 2 * 2 * 3 * 8 * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "decode"}, "is train for a torch module"),
        ({"optim": "adamv"}, "adamw"),
        ({"dims": {"seq": 4}}, "has batch alone"),
        ({"dims": {"batch": 0}}, "at least 1"),
        ({"shapes": {"pictures": (1, 3, 8, 8)}}, "follows its example_inputs"),
    ],
)
def test_bad_options_are_refused(step, options, message):
    with pytest.raises(forerun.InputError, match=message):
        forerun.load(step, **options)


def test_what_cannot_be_trained_or_run_is_refused(step):
    exported = torch.export.export(nn.Linear(2, 2), (torch.ones(2),))
    with pytest.raises(forerun.InputError, match=r"holds no backward pass.*example_inputs"):
        forerun.load(exported, mode="train")
    with pytest.raises(forerun.InputError, match="add --mode train"):
        forerun.load(exported, optim="sgd")
    with pytest.raises(forerun.InputError, match="none of its parameters requires a gradient"):
        forerun.load(nn.ReLU(), example_inputs=torch.ones(2), mode="train")
    with pytest.raises(forerun.InputError, match="can only be predicted"):
        forerun.measure(step)
