"""`forerun predict`."""

from forerun.cli import options
from forerun.cli.limits import Limits
from forerun.cli.results import Outputs


def predict(
    model: options.Model,
    *,
    on: options.On = "local",
    binding: options.Binding,
    costs: options.Costs = "auto",
    policy: options.Policy = None,
    threads: options.Threads = None,
    learn_shapes: options.LearnShapes = False,
    limits: Limits,
    outputs: Outputs,
) -> None:
    """Predict latency and memory, without running the model."""
    from forerun.api.predicting import predict

    outputs.check(model, on, costs)
    prediction = predict(
        model,
        on,
        costs=costs,
        policy=policy,
        threads=threads,
        static_shapes=not learn_shapes,
        **binding.options(),
    )
    outputs.give(prediction, on)
    limits.enforce(prediction)
