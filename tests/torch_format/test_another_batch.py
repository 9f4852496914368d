"""A program with a fixed batch, bound to another, is held against a real export at that batch."""

import re

import pytest

import forerun

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(1, 1, 8))

    def forward(self, *inputs):
        return self.function(self.weight, *inputs)


class Vision(nn.Module):
    """Windows and heads merged with the batch, an expanded class token, and reshapes that copy."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 2, 2), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.qkv, self.norm = nn.Linear(8, 24), nn.LayerNorm(8)
        self.token, self.mask = nn.Parameter(torch.ones(1, 1, 8)), nn.Parameter(torch.ones(4, 1, 4, 4))

    def forward(self, x):
        batch, x = len(x), self.stem(x)
        x = (x * x.mean((2, 3), keepdim=True)).permute(0, 2, 3, 1).roll((1, 1), (1, 2))
        windows = x.reshape(batch, 2, 2, 2, 2, 8).transpose(2, 3).reshape(-1, 4, 8)
        q, k, v = self.qkv(windows).reshape(-1, 4, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
        scores = ((q @ k.mT).view(-1, 4, 2, 4, 4) + self.mask).view(-1, 2, 4, 4).softmax(-1)
        x = (scores @ v).transpose(1, 2).reshape(batch, 16, 8)
        x = self.norm(torch.cat([self.token.expand(batch, -1, -1), x], 1))
        heads = x.unflatten(2, (2, 4)).transpose(1, 2)
        merged = heads.reshape(batch * 2, 17, 4)  # a view of one sample, and a copy of more
        x = functional.scaled_dot_product_attention(heads, heads, heads)
        return torch.einsum("bhnd,bhnd->bn", x, merged.view(batch, 2, 17, 4))[:, 0]


class Text(nn.Module):
    """Layers that put the batch second, a state that starts from zeros, and queries that are learnt."""

    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(10, 8), nn.GRU(8, 8, batch_first=True)
        self.attention, self.queries = nn.MultiheadAttention(8, 2), nn.Parameter(torch.ones(3, 1, 8))

    def forward(self, tokens, mask):
        mask = mask[torch.arange(len(mask))[:, None], torch.arange(5)[None]]  # as transformers builds masks
        x = self.gru(self.embed(tokens) * mask[..., None])[0].transpose(0, 1)
        queries = self.queries.repeat(1, len(tokens), 1)
        return self.attention(queries, x, x)[0].sum(0)


MODELS = {
    "vision": (Vision, lambda batch: (torch.ones(batch, 3, 8, 8),)),
    "text": (Text, lambda batch: (torch.ones(batch, 5, dtype=torch.long), torch.ones(batch, 5))),
}


@pytest.fixture(scope="module", params=MODELS)
def exports(request):
    build, inputs = MODELS[request.param]
    return {batch: forerun.load(build().eval(), example_inputs=inputs(batch)) for batch in (1, 2, 3)}


def costs(workload):
    found = forerun.predict(workload, "l4", costs="roofline")
    ops = [node.op for node in workload.graph if not isinstance(node.op.work, forerun.work.Free)]
    return [(op.work.flops, op.bytes, op.outputs) for op in ops], found.devices["l4"].peak_bytes


@pytest.mark.parametrize(("fixed", "asked"), [(1, 3), (2, 3), (3, 2)])
def test_it_equals_an_export_at_that_batch(exports, fixed, asked):
    changed = forerun.load(exports[fixed], dims={"batch": asked})
    assert costs(changed) == costs(exports[asked])
    assert f"fixed {fixed} to {asked}" in changed.notes[0]
    assert not forerun.load(changed, dims={"batch": fixed}).notes


@pytest.mark.parametrize(
    ("function", "batch", "cause"),
    [
        (lambda _, x: x - x.mean(0), 2, '"mean" (mean) mixes or picks samples'),
        (lambda _, x: x[0], 1, '"select" (select) mixes or picks'),
        (lambda _, x: x[:1], 1, "mixes or picks"),
        (lambda _, x: x.flatten(1) @ x.flatten(1).T, 1, '"matmul" (matmul) mixes samples'),
        (lambda _, x: x[torch.tensor([1, 0])], 2, '"index" (index) mixes or picks'),
        (lambda _, x: x.reshape(3, -1), 2, '"reshape" (reshape) mixes or picks'),
        (lambda token, x: torch.cat([token, x], 1), 1, 'needs "weight" to be as large as the batch'),
        (lambda _, x: torch.linalg.matrix_exp(x[..., :3]), 2, "is not known to keep it"),
    ],
)
def test_what_does_not_treat_samples_alike_is_refused(function, batch, cause):
    with pytest.raises(forerun.InputError, match=f"{re.escape(cause)}.*export it with a dynamic batch"):
        forerun.load(Function(function), example_inputs=torch.ones(batch, 3, 8), dims={"batch": 4})


def test_a_file_takes_another_batch_beside_an_open_length_but_is_not_run_so(cli, tmp_path):
    layer, axes = nn.Linear(8, 4), ({1: torch.export.Dim("seq")},)
    torch.export.save(
        torch.export.export(layer, (torch.ones(2, 3, 8),), dynamic_shapes=axes), path := tmp_path / "m.pt2"
    )
    loaded = forerun.load(path, dims={"batch": 5, "seq": 7})
    assert forerun.predict(loaded, "l4").matrix_flops == 2 * 5 * 7 * 8 * 4
    assert forerun.predict(loaded, "l4", dims={"seq": 9}).matrix_flops == 2 * 5 * 9 * 8 * 4
    swept = cli("sweep", path, "--on", "l4", "--dim", "seq=7", "--dim", "batch=1,2,4", "--json")
    assert [row["matrix_flops"] for row in swept.json["rows"]] == [448, 896, 1792]
    with pytest.raises(forerun.InputError, match="runs only with a batch of 2"):
        forerun.measure(loaded, allow_pickle=True)
