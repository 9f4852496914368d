"""Where prices come from. Prices hold for the graph that some engine runs, so a source names that too."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial

from forerun.costs.gpu.whole import EngineCosts
from forerun.costs.model import CostModel
from forerun.costs.roofline import Roofline
from forerun.graph.engine import Engine, Pass
from forerun.graph.workload import Workload
from forerun.hardware.cluster import Cluster
from forerun.passes.engines import engine_of
from forerun.passes.integer_kernels import read_weights_as_stored, use_integer_kernels
from forerun.passes.loading import quantisation_of


class CostSource(ABC):
    """It serves any size of a model, and makes a cost model for each."""

    def before_counting(self) -> tuple[Pass, ...]:
        """Passes that add what it knows of the model as written, such as shapes that depend on data."""
        return ()

    @abstractmethod
    def engine(self, workload: Workload, cluster: Cluster) -> Engine: ...

    @abstractmethod
    def costs(self, as_run: Workload, cluster: Cluster, engine: Engine) -> CostModel: ...

    def without_probes(self) -> "CostSource":
        return self

    def portable(self, pilot: Workload) -> "CostSource | None":
        """One that gives the same prices on any machine, if there is one. `pilot` is of any size."""
        return self


@dataclass(frozen=True, eq=False)
class Ready(CostSource):
    """A cost model that needs to know nothing of the workload: Grappler's, or the user's own."""

    model: CostModel
    own_engine: Engine | None = None

    def engine(self, workload: Workload, cluster: Cluster) -> Engine:
        def as_run(workload: Workload) -> Workload:
            return self.model.as_run(workload, cluster)

        engine = engine_of(workload)
        return self.own_engine or replace(
            engine, run_passes=(*engine.run_passes, as_run), policy=self.model.policy
        )

    def costs(self, as_run: Workload, cluster: Cluster, engine: Engine) -> CostModel:
        return self.model


@dataclass(frozen=True, eq=False)
class FromRates(CostSource):
    """A device's rates: as a roofline, or with the kernel models that were fitted for the catalogue."""

    fitted: bool = False
    advice: str = ""

    def engine(self, workload: Workload, cluster: Cluster) -> Engine:
        gpu = next((device for device in cluster.devices if self.fitted and device.kind == "gpu"), None)
        engine = engine_of(workload, on_gpu=bool(gpu))
        passes = [use_integer_kernels, read_weights_as_stored, *engine.run_passes]
        if workload.model and quantisation_of(workload.model, workload.bindings):
            from forerun.passes.quantising import multiply_as_able

            passes.insert(0, partial(multiply_as_able, device=gpu or cluster.devices[0]))
        if workload.bindings.engine and engine.tunes and all(each.kind != "gpu" for each in cluster.devices):
            warning = (
                f"{engine.name} runs only on NVIDIA GPUs, so only its fusion is modelled here; name a GPU "
                "with --on"
            )
            passes.append(lambda workload: workload.with_warnings(warning))
        if gpu and engine.on_gpu:
            passes.append(partial(engine.on_gpu, device=gpu))
            engine = replace(engine, overheads=engine.gpu_overheads)
        return replace(engine, run_passes=tuple(passes))

    def costs(self, as_run: Workload, cluster: Cluster, engine: Engine) -> CostModel:
        return EngineCosts(engine, cluster.devices) if self.fitted else Roofline(self.advice, engine.tf32)


def grappler_source(rules: str) -> CostSource:
    from forerun.costs.grappler import cost_model_named
    from forerun.passes.grappler import GRAPPLER

    return Ready(cost_model_named(rules), GRAPPLER)
