"""`forerun sweep`."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from forerun.cli import options
from forerun.cli.limits import MustFit, fail_on, unfit
from forerun.cli.output import Report, claim, print_result, write_report
from forerun.cli.parameters import Option
from forerun.cli.training import Training
from forerun.errors import InputError
from forerun.graph.mesh import AXES
from forerun.overwriting import write_output


def _parallel(flag: str, kind: str) -> Option:
    help = f"The {kind}-parallel sizes to try for an hf: model. Can be repeated."
    return Option(*options.parallel(flag, kind, help).flags, metavar="N,N", help=help)


@dataclass(frozen=True)
class Axes(options.Binding):
    """As on other commands, but a dimension, the type or a parallel size can have several values."""

    dim: Annotated[
        list[str] | None,
        Option(metavar="NAME=1,2,4", help="The values to try for a symbolic dimension. Can be repeated."),
    ] = None
    dtype: Annotated[
        list[str] | None, Option(metavar="TYPE,TYPE", help="The data types to try. Can be repeated.")
    ] = None  # type: ignore[assignment]
    tp: Annotated[list[str] | None, _parallel("tp", "tensor")] = None  # type: ignore[assignment]
    pp: Annotated[list[str] | None, _parallel("pp", "pipeline")] = None  # type: ignore[assignment]
    dp: Annotated[list[str] | None, _parallel("dp", "data")] = None  # type: ignore[assignment]
    ep: Annotated[list[str] | None, _parallel("ep", "expert")] = None  # type: ignore[assignment]

    def arguments(self) -> dict[str, Any]:
        if thousands := re.search(r"\d+,0\d\d\b", " ".join(self.dim or ())):
            raise InputError(
                f'the comma in "{thousands[0]}" would separate two values; write 1024, not 1,024'
            )
        return {
            **replace(self, dim=None).options(),
            "dims": options.assignments("--dim", self.dim, _sizes, "batch=1,2,4"),
            "dtype": _listed(",".join(self.dtype)) if self.dtype else None,
            **{axis: _counts(axis, getattr(self, axis)) for axis in AXES},
        }


@dataclass(frozen=True)
class Pricing(options.Pricing):
    threads: Annotated[
        list[str] | None,
        Option(metavar="N,N", help="The thread counts to try for ops on this machine. Can be repeated."),
    ] = None  # type: ignore[assignment]

    def options(self) -> dict[str, Any]:
        return super().options() | {"threads": _counts("threads", self.threads)}


def _counts(flag: str, texts: list[str] | None) -> list[int] | None:
    try:
        return _sizes(",".join(texts)) if texts else None
    except ValueError:
        raise InputError(f"cannot read --{flag}: write it like --{flag} 1,2,4") from None


def _listed(text: str) -> list[str]:
    return re.findall(r"[^,\s]+", text.strip("[]() "))


def _sizes(text: str) -> list[int]:
    return [int(size) for size in _listed(text) or [""]]


def sweep(
    model: options.Model,
    *,
    on: Annotated[
        list[str] | None,
        Option(
            metavar="TARGET",
            help="The hardware to try: a device, several (4xl4), or a cluster file. The default is "
            "local, this machine. Can be repeated.",
        ),
    ] = None,
    axes: Axes,
    training: Training,
    pricing: Pricing,
    must_fit: MustFit = False,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="TABLE", help="Save all the rows to a .csv or .json file."),
    ] = None,
    report: Report = None,
    details: options.Details = False,
    as_json: options.Json = False,
) -> None:
    """Predict a model over a grid of devices, sizes and data types.

    Every combination of the values that you list is predicted, and the best trade-offs between latency,
    throughput and memory are marked. For example: forerun sweep model.onnx --on l4 --on h100-sxm --dim
    batch=1,8,64
    """
    from rich.console import Console

    from forerun.api.sweeping import sweep
    from forerun.report.sweeps import sweep_csv
    from forerun.results.sweep import fit_faults

    claim({"-o": output, "--report": report})
    if output and output.suffix.lower() not in (".csv", ".json"):
        raise InputError(f"cannot tell the format of {output}: end its name with .csv or .json")
    with Console(stderr=True).status("reading") as status:
        result = sweep(
            model,
            on or None,
            **pricing.options(),
            workers=workers,
            scheduler=scheduler,
            on_progress=lambda done, total: status.update(f"{done:,} of {total:,} points"),
            **axes.arguments(),
            **training.options(),
        )
    if output:
        is_csv = output.suffix.lower() == ".csv"
        write_output(output, sweep_csv(result) if is_csv else json.dumps(result.to_dict()) + "\n")
    breaches = unfit(fit_faults(result) if must_fit else ())
    write_report(report, result, breaches)
    print_result(result, as_json, details=details)
    fail_on(breaches)
