"""`forerun.serving`."""

from typing import Any, Unpack

from forerun.api.predicting import read_once
from forerun.checks import checked
from forerun.collector import collector_paused
from forerun.estimate.options import check_options
from forerun.hardware.targets import Target, load_fleet
from forerun.results.serving import Serving
from forerun.serve.answer import answer
from forerun.serve.asking import Question, ServingOptions, decoding_step
from forerun.serve.deployment import deployed


@collector_paused()
@checked
def serving(model: object, on: Target, **options: Unpack[ServingOptions]) -> Serving:
    """Predict what a load of requests will do to a language model's server on these devices.

    `options` are those of `ServingOptions`, and a pair such as `input_tokens=(800, 1200)` is a uniform range.
    Without `requests`, a `rate` runs for two minutes but for 1,000 to 50,000 requests, and a `concurrency`
    sends ten for each client. `max_model_len` defaults to the load's longest request, whereas an engine takes
    the model's own limit. Requests stop when they reach it.

    A load has at most 2,000,000 requests, and a prompt or an answer at most 4,194,304 tokens. The ranges, the
    curve and the highest rate come from at most the first 50,000 requests.
    """
    check_options(options, ServingOptions)
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    fleet, question = load_fleet(on), Question.of(given)
    workload = decoding_step(read_once(model, None, {})[0], given)
    deployment = deployed(workload, fleet, question.sizes, question.settings, question.longest)
    deployment.check_room()
    return answer(deployment, question.load, question.limits, question.seed)
