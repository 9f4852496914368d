"""`forerun serving` and `forerun recommend`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from forerun.cli import options
from forerun.cli.limits import AllowInaccurate, MustFit, fail_on, time_limit, unchecked, unfit
from forerun.cli.output import Report, claim, print_result, write_report
from forerun.cli.parameters import Argument, Option
from forerun.cli.training import Tokens, Training, price_of
from forerun.errors import InputError

LanguageModel = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A language model, as hf:ORG/NAME or as hf:FOLDER for a folder with a config.json.",
    ),
]


def _count(text: str, *flags: str) -> Option:
    return Option(*flags, metavar="N", help=text)


def _switch(name: str, text: str) -> Option:
    return Option(f"--{name}/--no-{name}", help=f"{text} By default the engine decides.")


def _checked_limit(flag: str, text: str) -> str:
    time_limit(flag, text)
    return text


def _limit(flag: str, example: str, what: str) -> Option:
    text = f"The limit on the 99th percentile of the {what}. The exit status is 1 if it is not met."
    return Option(metavar=example, parser=partial(_checked_limit, flag), help=text)


@dataclass(frozen=True)
class Question:
    """The load, its limits, the model's types, the layout and the engine's settings."""

    input_tokens: Annotated[
        str | None,
        Option(metavar="N|A-B", help="The number of tokens in each prompt. A-B is a uniform range."),
    ] = None
    output_tokens: Annotated[
        str | None,
        Option(
            metavar="N|A-B", help="The number of tokens generated for each request. A-B is a uniform range."
        ),
    ] = None
    prefix_tokens: Annotated[
        int | None, _count("The length of a prefix that every prompt shares, such as a system prompt.")
    ] = None
    rate: Annotated[
        float | None,
        Option(
            metavar="R", help="The mean number of requests per second, arriving at random (Poisson) times."
        ),
    ] = None
    concurrency: Annotated[
        int | None,
        _count(
            "The number of clients. Each sends its next request as soon as the previous one finishes.",
            "--concurrency",
            "--max-concurrency",
        ),
    ] = None
    requests: Annotated[
        int | None,
        _count(
            "The total number of requests. Without --rate or --concurrency, they all arrive at once.",
            "--requests",
            "--num-prompts",
        ),
    ] = None
    requests_file: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Replay the requests in a file: a CSV with the columns arrival_s, input_tokens and "
            "output_tokens, or an Azure or Mooncake trace.",
        ),
    ] = None
    seed: Annotated[
        int | None, _count("The seed for random lengths and arrival times. The default is 0.")
    ] = None
    max_ttft: Annotated[str | None, _limit("--max-ttft", "1s", "time to first token")] = None
    max_tpot: Annotated[str | None, _limit("--max-tpot", "50ms", "time per output token")] = None
    engine: Annotated[
        str | None,
        Option(
            metavar="NAME[@VERSION]",
            help="The serving engine: vllm (the default), sglang or tensorrt-llm. A version, as in "
            "vllm@0.10, selects that release's defaults.",
        ),
    ] = None
    dtype: options.Dtype = None
    kv_dtype: options.KvDtype = None
    quantize_activations: options.QuantizeActivations = None
    block_scales: options.BlockScales = False
    experts_only: options.ExpertsOnly = False
    architecture: options.Architecture = None
    tp: options.Tp = None
    pp: options.Pp = None
    dp: Annotated[
        int | None,
        options.parallel("dp", "data", "Data parallelism: spread the requests over this many replicas."),
    ] = None
    ep: options.Ep = None
    max_num_batched_tokens: Annotated[
        int | None, _count("The maximum number of tokens in one engine step.")
    ] = None
    max_num_seqs: Annotated[int | None, _count("The maximum number of requests that run at once.")] = None
    block_size: Annotated[int | None, _count("The number of tokens in a block of the KV cache.")] = None
    max_model_len: Annotated[
        int | None,
        _count(
            "The maximum length of a request, prompt and output together. The default is the longest in "
            "the load."
        ),
    ] = None
    gpu_memory_utilization: Annotated[
        float | None, Option(metavar="0.9", help="The fraction of each GPU's memory that the engine may use.")
    ] = None
    num_gpu_blocks_override: Annotated[
        int | None, _count("Set the size of the KV cache to this many blocks.")
    ] = None
    enable_prefix_caching: Annotated[
        bool | None,
        _switch("enable-prefix-caching", "Whether requests reuse the KV cache of a shared prefix."),
    ] = None
    enable_chunked_prefill: Annotated[
        bool | None,
        _switch("enable-chunked-prefill", "Whether a long prompt is processed over several steps."),
    ] = None
    async_scheduling: Annotated[
        bool | None,
        _switch("async-scheduling", "Whether the next step is scheduled while the current one runs."),
    ] = None

    def given(self) -> dict[str, Any]:
        """Those that were given."""
        return {name: value for name, value in vars(self).items() if value is not getattr(Question, name)}


def serving(
    model: LanguageModel,
    *,
    on: Annotated[
        str | None,
        Option(
            metavar="TARGET",
            help="The server's hardware: a GPU (h100-sxm), several (4xl4), or a cluster file (.toml).",
        ),
    ] = None,
    question: Question,
    must_fit: MustFit = False,
    allow_inaccurate: AllowInaccurate = False,
    report: Report = None,
    details: options.Details = False,
    as_json: options.Json = False,
) -> None:
    """Predict how an LLM server performs under a load.

    It simulates continuous batching and the paged KV cache, and gives the time to first token, the time per
    output token and the throughput. Describe the load with --input-tokens, --output-tokens and one of
    --rate, --concurrency or --requests, or replay a trace with --requests-file. The engine's settings have
    vLLM's names.
    """
    if not on:
        raise InputError("name the server's GPUs, as in --on 4xh100-sxm")

    from forerun.api.serving import serving
    from forerun.serve.replica import NoRoomError

    claim({"--report": report})
    try:
        result = serving(model, on, **question.given())
    except NoRoomError as error:
        fail_on(unfit([str(error)] if must_fit else ()))
        raise
    breaches = result.misses
    if not breaches and result.inaccurate and not allow_inaccurate:
        limits = {"--max-ttft": question.max_ttft, "--max-tpot": question.max_tpot}
        breaches = [unchecked(flag, "some times are guessed") for flag, limit in limits.items() if limit]
    write_report(report, result, breaches)
    print_result(result, as_json, details=details)
    fail_on(breaches)


@dataclass(frozen=True)
class Step:
    """What a training step has besides the flags of `Question` and `Training`."""

    mode: Annotated[
        str | None, Option(metavar="train", help="Search for the fastest way to train, and not to serve.")
    ] = None
    dim: Annotated[
        list[str] | None,
        Option(metavar="NAME=N", help="For training: the global batch, and seq. Can be repeated."),
    ] = None
    optim: options.Optim = None
    autocast: options.Autocast = None
    tf32: options.Tf32 = None
    costs: options.Costs = "auto"
    tokens: Tokens = None

    def given(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value != getattr(Step, name)}
        dims = options.assignments("--dim", given.pop("dim", None), int, "seq=8192")
        return given | ({"dims": dims} if dims else {})


def _prices(texts: list[str] | None, targets: int) -> dict[str, float] | float:
    if texts and len(texts) == targets == 1 and "=" not in texts[0]:
        return price_of(texts[0])
    return options.assignments("--price", texts, float, "h100-sxm=2.5")


def recommend(
    model: LanguageModel,
    *,
    on: Annotated[
        list[str] | None,
        Option(
            metavar="TARGET",
            help="A kind of GPU to consider (l4), a kind with the most that you can use (16xl4), or a "
            "cluster file. Training uses all the devices that it names. Can be repeated.",
        ),
    ] = None,
    price: Annotated[
        list[str] | None,
        Option(
            metavar="KIND=N",
            help="Your price per device-hour, as in h100-sxm=2.5. With prices, the cheapest choice comes "
            "first. Can be repeated.",
        ),
    ] = None,
    question: Question,
    step: Step,
    training: Training,
    must_fit: Annotated[bool, Option(help="This has no effect here, since every choice fits.")] = False,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    details: options.Details = False,
    as_json: options.Json = False,
) -> None:
    """Find the fewest or cheapest GPUs that serve a load, or the fastest way to train.

    It searches the number of GPUs, the parallel layout and the engine's settings, and prints the command
    that launches the best choice. Any of these that you set with a flag is kept fixed. It exits with 1 if
    no choice meets the limits.

    With --mode train, it finds the fastest layouts that fit, and prints Megatron's flags or torchtitan's
    settings. For one GPU, it says what to turn on to fit. For example: forerun recommend hf:./llama-70b
    --mode train --on 512xh100-sxm --dim batch=1024 --dim seq=8192
    """
    if not on:
        raise InputError("name the kinds of GPU to choose from, as in --on h100-sxm --on l40s")
    prices, given = _prices(price, len(on)), question.given() | step.given() | training.options()

    from forerun.api.recommending import recommend

    result = recommend(model, on, price=prices, workers=workers, scheduler=scheduler, **given)
    print_result(result, as_json, details=details)
    fail_on([] if result.choices else ["none of these devices can serve this load within the limits"])
