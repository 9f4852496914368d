"""Calls that stand for no one op of PyTorch's: joints in the graph, and the kernels of engines."""

from forerun.formats.torch.outline import OWN
from forerun.graph.op import Op
from forerun.graph.registry import work_rule
from forerun.graph.work import Copy, Elementwise, Unknown, View, Work

JOINTS = ("join", "assumed", "hold")
_ADAMW_FLOPS = 14  # decay 1, the two moments 3 and 4, their corrections 2, root, epsilon, divide, subtract


@work_rule("join", "hold", domain=OWN)
def join(op: Op) -> Work:
    """Each output is its own input. The other inputs are waited for, and stay in memory until then."""
    return View(pairwise=True)


@work_rule("assumed", domain=OWN)
def assumed(op: Op) -> Work:
    """The end of a branch or a loop that was assumed, which makes the prediction a guess."""
    return Unknown(moved_bytes=0)


@work_rule("stack_trips", domain=OWN)
def stack_trips(op: Op) -> Work:
    """The results of all trips are copied into one tensor."""
    return Copy(moved_bytes=2 * sum(spec.bytes for spec in op.outputs))


@work_rule("write_cache", domain=OWN)
def write_cache(op: Op) -> Work:
    """The new keys and values are read and written, and the rest of the cache is left alone."""
    return Copy(moved_bytes=2 * (op.input(0).bytes + op.input(1).bytes))


@work_rule("adamw", domain=OWN)
def adamw(op: Op) -> Work:
    """Reads a parameter, its gradient and two moments, and writes all but the gradient."""
    return Elementwise(op.input(0).size, _ADAMW_FLOPS, moved_bytes=7 * op.input(0).bytes)
