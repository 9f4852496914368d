"""The prediction of a training step on a layout."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from forerun.costs.gpu.training import TrainingCosts
from forerun.costs.prices import price_graph
from forerun.estimate.options import refuse_layout
from forerun.estimate.parallel import refuse_if_rewritten
from forerun.estimate.priced import Priced
from forerun.estimate.pricing import Pricing
from forerun.estimate.training.answer import training_answer
from forerun.estimate.training.planning import idle_choices, plan_of, with_plan
from forerun.estimate.training.step import Plan, step_graph
from forerun.estimate.training.units import MicroBatch, read_micro_batch
from forerun.graph.recipe import Layout
from forerun.graph.workload import Workload
from forerun.hardware.cluster import Cluster
from forerun.hardware.network import Fleet
from forerun.language.answer import with_language_answer
from forerun.passes.folding import fold_weight_views
from forerun.passes.training.choices import is_laid_out, recipe_of
from forerun.results.outcome import Outcome
from forerun.results.prediction import Prediction, outcome_of
from forerun.results.stages import Layer
from forerun.results.stepped import SteppedPrediction
from forerun.schedule.program import lower
from forerun.schedule.simulate import simulate, simulate_again
from forerun.schedule.timeline import Rule


@dataclass(frozen=True)
class Rank:
    """One micro-batch through all layers, as one rank runs it. It serves any number of stages and copies."""

    prediction: Prediction
    micro_batch: MicroBatch

    @classmethod
    def of(cls, workload: Workload, fleet: Fleet, pricing: Pricing, plan: Plan) -> "Rank":
        workload = with_plan(workload, plan)
        priced = Priced.of(
            workload, fleet.one_of_each(1, plan.layout.stage), pricing._replace(sources=pricing.sources[:1])
        )
        outcome = priced.run(workload.graph, "in-order")
        timeline, graph = outcome.timeline, outcome.graph
        # The update belongs to the step, which shards it.
        is_update = np.array([phase == "update" for phase in graph.phases or ()])[
            timeline.program.nodes, None
        ]
        passes = simulate_again(
            timeline, Rule("in-order"), duration_ns=timeline.program.duration_ns * ~is_update
        )
        return cls(
            priced.prediction(replace(outcome, timeline=passes), "in-order"), read_micro_batch(timeline)
        )


def with_host(plan: Plan, rank: Rank) -> Plan:
    model = outcome_of(rank.prediction).model
    if isinstance(model, TrainingCosts):
        return plan._replace(host_ns=model.step_ns, pass_ns=model.pass_ns)
    return plan


def simulate_step(rank: Rank, plan: Plan, fleet: Fleet) -> Outcome:
    within, cluster = outcome_of(rank.prediction), fleet.one_of_each(plan.layout.pp, plan.layout.stage)
    model, plan = within.model, with_host(plan, rank)
    graph = step_graph(rank.micro_batch, plan, cluster.names)
    graph = fold_weight_views(Workload(graph)).graph
    prices = price_graph(graph, cluster, model)
    for refusal in prices.refusals.values():
        raise refusal
    program = lower(graph, Workload(graph).cut().fetches, cluster, prices.durations())
    placement = np.asarray(graph.device_index)
    timeline = simulate(program, placement[program.nodes])
    return Outcome(timeline, prices, placement, model, list(within.engines) * plan.layout.pp, {})


def predict_training(
    workload: Workload, cluster: Cluster, pricing: Pricing, op_by_op: Callable[[Workload], Prediction]
) -> Prediction:
    """`op_by_op` predicts a step that has no layout."""
    bindings, bound_ns = workload.bindings, None
    predict: Callable[[Workload], Prediction]
    if is_laid_out(bindings):
        if workload.graph.is_placed:
            refuse_layout(workload, "the graph's nodes are placed already")
        fleet = Fleet.of(cluster)
        plan = plan_of(workload, fleet)
        if plan.micro_batches * plan.layout.dp * plan.layout.cp > 1:
            refuse_if_rewritten(workload)
        predict = partial(_laid_out, fleet=fleet, pricing=pricing, plan=plan)
    else:
        plan, predict = Plan(recipe_of(bindings), Layout(), 1), op_by_op

    def under(policies: str) -> Prediction:
        return predict(replace(workload, bindings=replace(bindings, recompute=policies)))

    if bindings.recompute == "auto":
        from forerun.estimate.training.recomputation import best_recomputation

        prediction, bound_ns = best_recomputation(under, plan)
    else:
        prediction = predict(workload)
    answer = cache(partial(training_answer, prediction, workload, bound_ns))
    warnings = [*prediction._warnings, *idle_choices(workload, plan)]
    return replace(prediction, _cluster=cluster, _training=answer, _warnings=warnings)


def _laid_out(workload: Workload, fleet: Fleet, pricing: Pricing, plan: Plan) -> Prediction:
    rank = Rank.of(workload, fleet, pricing, plan)
    within = replace(rank.prediction, notes=[*_notes(plan, fleet), *rank.prediction.notes])
    layers = [Layer(unit.name, unit.forward.time, unit.backward.time) for unit in rank.micro_batch.units]
    chunks = [{unit: layers[unit] for unit in chunk} for chunk in plan.chunks(len(layers))]
    prediction: Prediction = SteppedPrediction.of(within, simulate_step(rank, plan, fleet), chunks)
    return (
        with_language_answer(prediction, workload, None, is_split=False)
        if workload.is_architecture
        else prediction
    )


def _notes(plan: Plan, fleet: Fleet) -> Iterator[str]:
    layout = plan.layout
    if fleet.size > 1:
        network = f"are in {fleet.description}" if fleet.description else "have no links"
        each = f"; each stage has {layout.stage:,} of them" if min(layout.stage, layout.pp) > 1 else ""
        yield f"the {fleet.size:,} devices {network}{each}"
    if idle := fleet.size - layout.devices:
        yield f"the layout leaves {idle:,} of the {fleet.size:,} devices idle"
    if max(layout.tp * layout.cp, layout.ep) > fleet.server:
        yield "collectives within a layer cross servers, where real networks are often slower than this"
