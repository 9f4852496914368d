"""`forerun.load` and `forerun.predict`."""

from dataclasses import replace
from math import inf
from os import PathLike
from typing import Unpack

from forerun.checks import checked
from forerun.collector import collector_paused
from forerun.errors import InputError
from forerun.estimate.estimator import estimate, with_usual_layout
from forerun.estimate.options import LoadOptions, Options, bound, check_options, target_of
from forerun.estimate.pricing import GRAPPLER_COSTS, PricingChoice
from forerun.formats.open import open_model
from forerun.graph.graph import Graph
from forerun.graph.workload import Model, Workload
from forerun.hardware.cluster import Cluster
from forerun.hardware.targets import Target, load_any_cluster
from forerun.overwriting import note_inputs
from forerun.plans.location import is_plan
from forerun.results.limits import fit_fault, require_fit
from forerun.results.prediction import Prediction


@collector_paused()
@checked
def load(model: object, **options: Unpack[LoadOptions]) -> Workload:
    """Read a model without its weights, and bind what it leaves open.

    `model` is a path, an `hf:` name, a `ModelProto`, a `GraphDef`, a `tf.function`, a Keras model, an
    `ExportedProgram`, a torch module with `example_inputs=`, or a `Graph`. Given a `Workload`, this binds the
    model again without reading it. `options` are those of `LoadOptions`.
    """
    check_options(options, LoadOptions)
    return bound(*read_once(model, None, options))


def read_once(model: object, costs: object, options: LoadOptions) -> tuple[Model | Workload, LoadOptions]:
    """What can be bound many times without reading, and the options to bind it with under these costs."""
    options = options.copy()
    example_inputs = options.pop("example_inputs", None)
    if not isinstance(model, Workload) and str(costs).strip().lower() in GRAPPLER_COSTS:
        options.setdefault("unknown_as_one", True)
    if isinstance(model, str | PathLike) and is_plan(model):
        from forerun.plans.reading import read_plan

        return read_plan(model).workload(), options
    if isinstance(model, Graph | Workload):
        return Workload(model) if isinstance(model, Graph) else model, options
    if (
        isinstance(model, str)
        and model.startswith("hf:")
        and str(options.get("mode")).strip().lower() == "train"
    ):
        from forerun.formats.hf.adapters import adapter_file, base_model

        if adapter := adapter_file(model.removeprefix("hf:")):
            model, options["lora"] = f"hf:{base_model(adapter)}", options.get("lora") or adapter
    source = open_model(model, example_inputs, to_train=bool(options.get("mode")))
    note_inputs(source.files)
    return source, options


@collector_paused()
@checked
def predict(
    model: object,
    on: Target | None = None,
    *,
    costs: PricingChoice = "auto",
    policy: str | None = None,
    threads: int | None = None,
    tf32: bool | None = None,
    probe: bool = False,
    static_shapes: bool = True,
    must_fit: bool = False,
    tokens: float | None = None,
    price: float | None = None,
    **options: Unpack[LoadOptions],
) -> Prediction:
    """Predict how `model` will run on `on`, without running it. `model` and `options` are as for `load`.

    `on` defaults to this machine or, for a plan, to the cluster and the costs that it was made for. With
    `must_fit`, it is an error if the model is not known to fit. For a training step, `tokens` is the length
    of the whole run, and `price` is what one device costs for an hour.
    """
    pricing = Options(costs, policy, threads, tf32, probe, static_shapes)
    loaded = load_for(model, on, pricing, options)
    prediction = with_usual_layout(estimate(*loaded), *loaded[:2])
    if tokens is not None or price is not None:
        prediction = _for_run(prediction, tokens, price)
    require_fit([fit_fault(prediction)] if must_fit else ())
    return prediction


def _for_run(prediction: Prediction, tokens: float | None, price: float | None) -> Prediction:
    if not prediction.training:
        raise InputError("--tokens and --price are for a training step; add --mode train")
    if not (tokens is None or 1 <= tokens < inf) or not (price is None or 0 <= price < inf):
        raise InputError("--tokens must be at least 1, and --price must not be negative")
    answer = prediction.training.for_run(tokens, price)
    return replace(prediction, _training=lambda: answer)


@collector_paused()
def load_for(
    model: object, on: Target | None, options: Options, loading: LoadOptions
) -> tuple[Workload, Cluster, Options]:
    """The workload, and the cluster and the options to predict it with: by default, a plan's own."""
    # A mistaken target is refused before a large model is read.
    cluster = None if on is None else load_any_cluster(on, threads=options.threads)
    check_options(loading, LoadOptions)
    workload = bound(*read_once(model, options.costs, loading))
    return workload, *target_of(workload, cluster, options)
