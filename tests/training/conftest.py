import pytest

import forerun

SIZES = {
    "hidden_size": 64,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "num_hidden_layers": 4,
    "intermediate_size": 176,
    "vocab_size": 256,
    "dtype": "bfloat16",
}


def _loaded(tmp_path_factory, family, **more):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from benchmarks.language_models import saved

    source = saved({"model_type": family, **SIZES, **more}, tmp_path_factory.mktemp(family))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("forerun.formats.hf.library._MOST_TRACES_AHEAD", 0)
        return forerun.load(source, mode="train", dims={"batch": 8, "seq": 64})


@pytest.fixture(autouse=True)
def _only_the_traces_that_are_needed(no_traces_ahead):
    pass


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return _loaded(tmp_path_factory, "llama")


@pytest.fixture(scope="session")
def mixtral(tmp_path_factory):
    return _loaded(
        tmp_path_factory, "mixtral", num_hidden_layers=1, num_local_experts=8, num_experts_per_tok=2
    )


@pytest.fixture(scope="session")
def gpt(tmp_path_factory):
    """Tied, with dropout, and four times as wide within a layer."""
    return _loaded(tmp_path_factory, "gpt2", num_hidden_layers=3, activation_function="gelu", n_positions=64)


@pytest.fixture(scope="session")
def build_module():
    """A module of the user's own, whose layers are unlike."""
    nn = pytest.importorskip("torch").nn

    class Block(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, width), nn.Linear(width, 32)

        def forward(self, x):
            return x + self.down(nn.functional.gelu(self.up(self.norm(x))))

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.layers = nn.Linear(48, 32), nn.ModuleList(map(Block, (256, 64, 128)))
            self.last = nn.Linear(32, 8)

        def forward(self, x):
            x = self.first(x)
            for layer in self.layers:
                x = layer(x)
            return self.last(x).square().mean()

    return lambda dtype=None: Net().to(dtype)


@pytest.fixture(scope="session")
def module(build_module):
    import torch

    return forerun.load(build_module(), example_inputs=torch.ones(8, 64, 48), mode="train")
