"""`forerun serving` and `forerun recommend` as a user meets them: flags, statuses, summaries and the page."""

import json
import shlex
from dataclasses import fields, replace

import pytest

import forerun
from benchmarks.language_models import SMALL, saved
from forerun.cli.serving import Question
from forerun.results.serving import Choice, Recommendation
from forerun.serve.asking import ServingOptions
from forerun.units import format_time
from tests.html_report.browser import browser, visit  # noqa: F401

pytest.importorskip("torch")
pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")

LENGTHS = ("--input-tokens", "48-80", "--output-tokens", 8)
LOAD = (*LENGTHS, "--rate", 20, "--requests", 100)
NASTY = "<img src=x onerror=alert(1)>[bold]\x1b[31m"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(SMALL["llama"] | {"dtype": "bfloat16"}, tmp_path_factory.mktemp("llama"))


@pytest.fixture
def serve(cli, model):
    return lambda *flags, on="l4": cli("serving", model, "--on", on, *flags)


@pytest.fixture(scope="module")
def result(model):
    return forerun.serving(model, "l4", input_tokens="48-80", output_tokens=8, rate=20, requests=100)


def test_every_option_is_a_flag():
    assert {each.name for each in fields(Question)} == set(ServingOptions.__annotations__)


def test_the_json_is_that_of_the_function(serve, result):
    found = serve(*LOAD, "--json").json
    assert found == json.loads(json.dumps(result.to_dict()))
    assert (found["schema"], found["fits"], found["requests"], found["warnings"]) == (1, True, 100, [])
    for key in ("duration_ns", "steps", "preemptions", "weight_bytes", "cache_tokens"):
        assert type(found[key]) is int
    for key in ("ttft_ns", "tpot_ns", "request_ns"):
        assert {name: type(time) for name, time in found[key].items()} == dict.fromkeys(
            ("mean", "p50", "p90", "p99"), int
        )
    assert found["requests_per_second"] == pytest.approx(100e9 / found["duration_ns"])
    assert found["output_tokens_per_second"] == pytest.approx(8 * found["requests_per_second"])
    assert found["request_ns"]["mean"] == pytest.approx(
        found["ttft_ns"]["mean"] + 7 * found["tpot_ns"]["mean"], abs=8
    )


def test_a_seed_repeats_a_run(serve):
    first, again, other = (serve(*LOAD, "--seed", seed, "--json").json for seed in (1, 1, 2))
    assert first == again and first["ttft_ns"] != other["ttft_ns"]


def test_vllms_flags_reach_the_engine(serve):
    flags = "--tensor-parallel-size 2 --no-enable-prefix-caching --no-async-scheduling"
    flags += " --max-num-seqs 4 --block-size 16"
    found = serve(*LOAD, *flags.split(), "--num-gpu-blocks-override", 50, "--json", on="4xl4").json
    expected = {"enable_prefix_caching": False, "async_scheduling": False, "max_num_seqs": 4}
    assert found["settings"].items() >= expected.items() and found["cache_tokens"] == 800
    assert found["layout"].items() >= {"tp": 2, "dp": 2}.items()


def test_a_limit_is_on_the_99th_percentile(serve, result):
    for flag, times in (("--max-ttft", result.ttft_ns), ("--max-tpot", result.tpot_ns)):
        assert serve(*LOAD, flag, f"{times['p99'] + 1}ns").status == 0
        missed = serve(*LOAD, flag, f"{times['p99'] - 1}ns")
        assert missed.status == 1 and "misses a limit" in missed.out
        assert missed.err.startswith("failed: the 99th percentile") and flag in missed.err
    assert "is read as 500 s" in serve(*LOAD, "--max-ttft", 500).err


def test_a_limit_on_guessed_times_is_not_passed(serve, result, monkeypatch):
    monkeypatch.setattr("forerun.api.serving.serving", lambda *_, **__: replace(result, inaccurate=True))
    extras = ((), ("--max-ttft", "1s"), ("--max-ttft", "1s", "--allow-inaccurate"))
    assert [serve(*LOAD, *extra).status for extra in extras] == [0, 1, 0]


def test_an_overloaded_queue_grows_without_end(serve):
    flags = (*LENGTHS, "--max-num-seqs", 1, "--rate", 5000, "--requests")
    short, long = (serve(*flags, count, "--json").json for count in (200, 2000))
    assert short["overloaded"] and short["limited_by"] == "--max-num-seqs"
    assert long["ttft_ns"]["mean"] == pytest.approx(10 * short["ttft_ns"]["mean"], rel=0.1)
    said = serve(*flags, 200, "--max-ttft", "1000s")
    assert said.status == 1 and "queue keeps growing" in said.out.splitlines()[1]


@pytest.mark.parametrize(
    ("on", "flags", "cause"),
    [
        ("4xl4", (*LOAD, "--tp", 3), "--tp 2"),
        ("2xl4", (*LOAD, "--tp", 4), "4xl4"),
        ("2xl4", (*LOAD, "--dp", 4), "4xl4"),
        ("l4", (*LOAD, "--num-gpu-blocks-override", 1), "a request may have 88"),
        ("l4", (*LOAD, "--gpu-memory-utilization", 0.001), "no room"),
        ("l4", (*LOAD, "--gpu-memory-utilization", 90), "at most 1"),
        ("l4", (*LOAD, "--max-model-len", 64), "at least 81"),
        ("l4", (*LENGTHS, "--requests", 10**9), "limit of 2,000,000"),
        ("l4", (*LENGTHS, "--rate", "nan"), "--rate must be"),
        ("l4", (*LENGTHS, "--rate", 0), "--rate must be"),
        ("l4", (*LOAD, "--concurrency", 4), "give only one of them"),
        ("l4", LENGTHS, "say how requests arrive"),
        ("l4", ("--rate", 1), "--input-tokens"),
        ("l4", (*LOAD, "--max-ttft", "soon"), "--max-ttft"),
        ("l4", (*LOAD, "--engine", "eager"), "not a serving engine"),
        ("l4", (*LOAD, "--speculative-config", "{}"), "not modelled"),
        ("l4", (*LENGTHS, "--request-rate", 3), "write --rate"),
        ("l4", ("--requests-file", "missing.csv"), "missing.csv"),
        ("1000000xl4", LOAD, "from 1 to 256"),
    ],
)
def test_what_cannot_be_gets_one_line(serve, on, flags, cause):
    assert cause in serve(*flags, on=on).error


def test_no_room_fails_must_fit(serve):
    failed = serve(*LOAD, "--gpu-memory-utilization", 0.001, "--must-fit")
    assert failed.status == 1 and failed.err.startswith("failed: --must-fit")


def test_a_file_of_requests_is_served_and_never_overwritten(serve, model, write):
    text = "arrival_s,input_tokens,output_tokens,prefix_id,prefix_tokens\n0,100,2,a,64\n5,100,2,a,64\n"
    path = write("requests.csv", text)
    found = serve("--requests-file", path, "--json").json
    assert found["prefix_hit_share"] == 64 / 200 and 5e9 < found["duration_ns"] < 5.1e9
    for output in (path, f"{model.removeprefix('hf:')}/config.json"):
        assert "it is an input" in serve("--requests-file", path, "--report", output).error
    assert path.read_text() == text


def test_the_summary_leads_with_the_answer(serve, result):
    lines = serve(*LOAD).out.splitlines()
    assert lines == str(result).splitlines() and len(lines) <= 24
    assert lines[1] == "keeps up with 20 requests/s"
    first = next(line for line in lines if line.startswith("first token"))
    assert all(format_time(time) in first for time in (*result.ttft_ns.values(), *result.ranges["ttft_ns"]))
    assert f"{result.cache_tokens:,} tokens" in str(result)
    assert "[bold]\\x1b[31m" in str(replace(result, model=NASTY))


def test_a_result_records_the_limits_that_it_was_judged_by(serve, result):
    assert (result.max_ttft_ns, result.max_tpot_ns) == (None, None)
    found = serve(*LOAD, "--max-ttft", "1.5s", "--json").json
    assert (found["max_ttft_ns"], found["max_tpot_ns"]) == (1_500_000_000, None)
    text = str(replace(result, max_tpot_ns=50_000_000))
    assert "and meets its limits" in text and "p99 time per output token at most 50 ms" in text


def test_answers_of_one_token_have_no_time_per_token(serve, tmp_path, visit):  # noqa: F811
    said = serve("--input-tokens", 64, "--output-tokens", 1, "--requests", 1, "--report", tmp_path / "a.html")
    assert said.status == 0 and "first token" in said.out and "per token" not in said.out
    page = visit(tmp_path / "a.html")
    assert page.is_visible("#ttft-plot .point >> nth=0") and not page.is_visible("#tpot-plot")
    assert "a prompt has 64 tokens and an answer has 1." in page.inner_text("#inputs")


def test_the_page_plots_the_curve_the_queue_and_the_cache(result, visit):  # noqa: F811
    page = visit(replace(result, model=NASTY).to_html())

    def drawn(plot):
        return page.evaluate("id => document.getElementById(id).data.map(line => line.y)", f"{plot}-plot")

    for name in ("ttft", "tpot"):
        curves = [[point[f"{name}_{key}_ns"] for point in result.curve] for key in ("p50", "p99")]
        assert drawn(name) == [*curves, [getattr(result, f"{name}_ns")["p99"]]]
    assert drawn("queue") + drawn("cache") == [[row[at] for row in result.over_time] for at in (1, 2, 3)]
    assert page.inner_text("h1").startswith("<img src=x") and page.locator("main img").count() == 0
    assert result._repr_html_().startswith("<iframe")


def test_a_recommendation_shows_runners_up_doubts_and_whole_commands():
    launch, times = "vllm serve ./llama" + " --a-long-flag 1" * 20, {"p99": 5 * 10**8}
    arguments = ["serving", "hf:my model", "--on", "4xl4"]
    best = Choice("l4", 4, 3.2, {"tp": 4}, {"max_num_seqs": 64}, times, {}, 12.0, True, arguments, launch)
    other = replace(best, device="l40s", devices=2, cost_per_hour=4.0, is_sure=False)
    close = Recommendation("llama", [best, other], False, [], [])
    lines = str(close).splitlines()
    assert lines[0] == "Serve llama on 4 x l4 with --tp 4, at 3.20 per hour"
    assert any(line.startswith("2 x l40s") and line.endswith("--max-num-seqs 64") for line in lines)
    assert f"  {launch}" in lines and shlex.split(lines[-1]) == ["forerun", *arguments]
    assert "within prediction error" in str(close)
    assert "within prediction error" not in str(replace(close, order_is_sure=True))


def test_a_choices_arguments_give_its_figures_again(cli, model):
    kinds = ("--on", "l4", "--on", "l40s", "--price", "l4=0.8", "--price", "l40s=2")
    found = cli("recommend", model, *kinds, *LOAD, "--max-ttft", "1s", "--workers", 1, "--json").json
    best = found["choices"][0]
    assert (found["schema"], best["devices"], best["cost_per_hour"]) == (1, 1, 0.8) and best["launch"]
    assert cli(*best["arguments"], "--json").json["ttft_ns"] == best["ttft_ns"]


def test_recommend_fails_without_a_choice_and_refuses_bad_input(cli, model):
    failed = cli("recommend", model, "--on", "l4", *LOAD, "--max-ttft", "1us", "--workers", 1)
    assert failed.status == 1 and "none of these" in failed.out and "warning: " in failed.err
    assert "--on h100-sxm" in cli("recommend", model, *LOAD).error
    two = "--on", "l4", "--on", "t4"
    assert "--price h100-sxm=2.5" in cli("recommend", model, *two, "--price", "2.5", *LOAD).error
