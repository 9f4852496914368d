"""`forerun predict`."""

from forerun.cli import options
from forerun.cli.limits import Limits
from forerun.cli.results import Outputs
from forerun.errors import some_of


def predict(
    model: options.Model,
    *,
    on: options.On = None,
    binding: options.Binding,
    costs: options.Costs = "auto",
    policy: options.Policy = None,
    threads: options.Threads = None,
    tf32: options.Tf32 = False,
    probe: options.Probe = False,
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
        tf32=tf32,
        probe=probe,
        static_shapes=not learn_shapes,
        **binding.options(),
    )
    outputs.give(prediction, on or some_of(prediction.devices, 4))
    limits.enforce(prediction)
