"""Reading `.pt2` archives that are written here by hand, so that torch plays no part."""

import json
import subprocess
import sys
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import forerun
from forerun.errors import UnknownNameError
from forerun.formats.sizes import evaluate

BATCH, SEQ = (f"Symbol('{name}', positive=True, integer=True)" for name in ("s77", "s27"))


def meta(*sizes):
    stated = [{"as_int": n} if isinstance(n, int) else {"as_expr": {"expr_str": n}} for n in sizes]
    return {"dtype": 7, "sizes": stated, "strides": []}


def tensor(name):
    return {"as_tensor": {"name": name}}


def document(seq=SEQ, version=(8, 20), target="torch.ops.aten.linear.default"):
    """x [batch, seq, 8] through a linear layer to 16."""
    node = {
        "target": target,
        "inputs": [{"name": "input", "arg": tensor("x")}, {"name": "weight", "arg": tensor("p_w")}],
        "outputs": [tensor("y")],
        "metadata": {"nn_module_stack": "L__self__,,M;L__self__b,blocks.0.up,torch.nn.Linear"},
    }
    graph = {
        "inputs": [tensor("p_w"), tensor("x")],
        "outputs": [tensor("y")],
        "nodes": [node],
        "tensor_values": {"p_w": meta(16, 8), "x": meta(BATCH, seq, 8), "y": meta(BATCH, seq, 16)},
    }
    specs = [
        {"parameter": {"arg": {"name": "p_w"}, "parameter_name": "blocks.0.up.weight"}},
        {"user_input": {"arg": tensor("x")}},
    ]
    return {
        "graph_module": {"graph": graph, "signature": {"input_specs": specs}},
        "range_constraints": {"s77": {"min_val": 2, "max_val": None}, "s27": {"min_val": 3, "max_val": 99}},
        "schema_version": dict(zip(("major", "minor"), version, strict=True)),
    }


@pytest.fixture
def archive(tmp_path):
    def save(content, member="m/models/model.json"):
        with zipfile.ZipFile(tmp_path / "m.pt2", "w", zipfile.ZIP_DEFLATED) as file:
            file.writestr(member, content if isinstance(content, str) else json.dumps(content))
        return tmp_path / "m.pt2"

    return save


@pytest.mark.parametrize(
    "flags",
    ["--dim batch=4 --dim seq=5", "--dim x.0=4 --dim x.1=5", "--dim s77=4 --dim s27=5", "--shape x=4,5,8"],
)
def test_a_dimension_answers_to_each_of_its_names(cli, archive, flags):
    found = cli("predict", archive(document()), "--on", "l4", "--json", *flags.split()).json
    assert (found["matrix_flops"], found["parameters"], found["warnings"]) == (5_120, 128, [])
    assert found["nodes"][0]["layer"] == "blocks.0/up"


def test_reading_imports_no_torch(archive):
    code = "import forerun, sys; forerun.load(sys.argv[1], dims={'seq': 5}); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, archive(document())], text=True) == "False\n"


def test_an_open_batch_is_one_with_a_warning(archive):
    workload = forerun.load(archive(document()), dims={"seq": 5})
    assert workload.graph.spec("y").shape == (1, 5, 16)
    assert "--dim batch=N" in workload.warnings[0]


def test_a_derived_dimension_is_solved_for_its_symbol(archive):
    path = archive(document(seq=f"Add(Mul(Integer(2), {SEQ}), Integer(1))"))
    assert forerun.load(path, shapes={"x": (1, 9, 8)}).graph.spec("y").shape == (1, 9, 16)
    with pytest.raises(forerun.InputError, match="nearest size that it takes is 11"):
        forerun.load(path, shapes={"x": (1, 10, 8)})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "[batch, seq, 8], with dimensions that have no value; add --dim seq=N"),
        ("--dim seq=100", "at most 99"),
        ("--dim seq=2", "at least 3"),
        ("--dim sqe=5", 'did you mean "seq"'),
        ("--shape x=1,5,9", "contradicts the model"),
        ("--shape x=1,5,8 --dim seq=6", "other flags make that 6"),
        ("--dim seq=5 --mode decode", "is for hf: models"),
        ("--dim seq=5 --trips loop=2", "no loop is named"),
    ],
)
def test_sizes_that_the_program_cannot_take_are_refused(cli, archive, flags, message):
    assert message in cli("predict", archive(document()), *flags.split()).error


@pytest.mark.parametrize(
    ("content", "member", "message"),
    [
        (
            document(version=(9, 0)),
            "m/models/model.json",
            "schema 9.0, and forerun knows 8.20; upgrade forerun",
        ),
        (document(version=(5, 1)), "serialized_exported_program.json", "too old"),
        (document() | {"graph_module": []}, "m/models/model.json", "the file is damaged"),
        ("{", "m/models/model.json", "not JSON"),
        ("[]", "m/models/model.json", "no schema version"),
        (" " * (40 << 20), "m/models/model.json", "unpacks to 40 MiB"),
        ("", "m/data.pkl", "torch.save or TorchScript"),
        ("", "m/data/aotinductor/model/a.so", "AOTInductor"),
        ("", "word/document.xml", "holds no exported program"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_other_archives_are_refused(cli, archive, content, member, message):
    assert message in cli("predict", archive(content, member)).error


def test_a_file_cut_short_is_refused(cli, archive):
    path = archive(document())
    path.write_bytes(path.read_bytes()[:100])
    assert "cut short" in cli("predict", path).error


def test_a_newer_minor_schema_is_read_with_a_warning(archive):
    assert "schema 8.99" in forerun.load(archive(document(version=(8, 99))), dims={"seq": 5}).warnings[0]


def test_a_size_is_never_run_as_code(cli, archive, tmp_path):
    size = f"open({str(tmp_path / 'made')!r}, 'w')"
    assert "not an expression" in cli("predict", archive(document(seq=size))).error
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "size", ["Pow(Integer(9), Integer(10**9))", "((9**200)**200)**200", "FloorDiv(1, 0)"]
)
def test_a_size_without_a_sane_value_is_refused(size):
    with pytest.raises(forerun.InputError):
        evaluate(size, {})


def test_an_unknown_op_costs_its_bytes_as_a_guess(archive):
    found = forerun.predict(
        archive(document(target="torch.ops.mine.fold.default")), "l4", shapes={"x": (1, 4, 8)}
    )
    assert (found.unknown_ops, found.inaccurate, found.nodes[0].bytes) == (
        ["fold"],
        True,
        4 * (32 + 128 + 64),
    )


@given(st.integers(0, 10**12), st.integers(1, 999))
def test_both_of_sympys_spellings_give_exact_values(n, d):
    values = {"s27": n, "d": d}
    assert evaluate(f"FloorDiv(Add({SEQ}, Integer(-1)), Symbol('d'))", values) == (n - 1) // d
    assert evaluate("Max(1, ceiling(s27/d)) + Mod(s27, d)", values) == max(1, -(-n // d)) + n % d
    assert evaluate("(s27 >= d) & Ne(d, 7)", values) == (n >= d and d != 7)


@pytest.mark.parametrize("given", [{"dims": {"ghost": 1}}, {"shapes": {"ghost": [1]}}])
def test_an_unknown_name_is_told_from_other_bad_input(archive, given):
    with pytest.raises(UnknownNameError) as raised:
        forerun.load(archive(document()), **given)
    assert raised.value.name == "ghost"


def test_what_is_often_given_in_place_of_a_program_gets_a_way_forward(cli, write):
    assert "torch.export.save" in cli("predict", write("weights.pt", "PK")).error
    assert "name it as hf:" in cli("predict", write("config.json", '{"model_type": "gpt2"}')).error
    assert cli("predict", "Qwen/Qwen2.5-7B").error.endswith("hf:Qwen/Qwen2.5-7B")
    assert "hf:" not in cli("predict", "models/absent.onnx").error
