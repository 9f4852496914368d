"""What an op does, in terms that belong to no file format and no device.

Formats count work and cost models price it. Counts are exact Python integers, and a multiply-add
is two FLOPs. An op reads all its inputs and writes all its outputs, unless its work states `moved_bytes`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from math import ceil, prod

# This module is `forerun.work`. The other kinds belong to the readers.
__all__ = [
    "Attention",
    "Convolution",
    "Copy",
    "Elementwise",
    "Experts",
    "Fused",
    "Given",
    "MatrixProduct",
    "Recurrent",
    "Reduction",
    "Transpose",
    "View",
    "Work",
]


@dataclass(frozen=True, slots=True)
class Work:
    """The base of every kind of work."""

    moved_bytes: int | None = field(default=None, kw_only=True)
    strided: bool = field(default=False, kw_only=True, repr=False)
    """Whether its kernel works out an address for each element, as its operands are not laid out alike."""
    channels_last: bool = field(default=False, kw_only=True, repr=False)
    """Of work on pictures, where a library has a kernel for each layout."""

    @property
    def matrix_flops(self) -> int:
        """Twice the multiply-adds of products, convolutions, attention and recurrent cells."""
        return 0

    @property
    def vector_flops(self) -> int:
        """All other arithmetic, bias included."""
        return 0

    @property
    def flops(self) -> int:
        return self.matrix_flops + self.vector_flops

    @property
    def formula(self) -> str:
        """How `flops` comes about, for a reader to check."""
        return "no arithmetic"


@dataclass(frozen=True, slots=True)
class Free(Work):
    """Takes no time while the model runs."""


@dataclass(frozen=True, slots=True)
class Input(Free):
    """A tensor that the caller hands in, and keeps."""


@dataclass(frozen=True, slots=True)
class Weight(Free):
    """A stored tensor. `parameters` is not its element count if it is packed, or a quantisation scale."""

    parameters: int
    handle_bytes: int = 0
    """The size of a variable whose output is only a handle to it."""


@dataclass(frozen=True, slots=True)
class Constant(Free):
    """Known before the run and not a weight: a literal, or the shape of another tensor."""


@dataclass(frozen=True, slots=True)
class View(Free):
    """The first output shares the first input's memory; if `pairwise`, each shares that of its own input."""

    pairwise: bool = False


@dataclass(frozen=True, slots=True)
class Matrix(Work):
    """Work for matrix units, which multiply in `dtype`. `extra_flops` is bias, activation and the like."""

    dtype: str = field(default="float32", kw_only=True)
    extra_flops: int = field(default=0, kw_only=True)
    weight_dtype: str = field(default="", kw_only=True)
    """How the weight is stored, if not in `dtype`: "int8", "int4", "float8", "mxfp4" or "nvfp4"."""
    block_scaled: bool = field(default=False, kw_only=True)
    """Whether float8 operands have a scale for each block, and not one for each tensor or row."""

    @property
    def factors(self) -> tuple[int, ...]:
        """Numbers whose product is the count of multiply-adds."""
        raise NotImplementedError

    @property
    def real_products(self) -> int:
        """How many multiply-adds of real numbers each of those takes."""
        return 4 if self.dtype.startswith("complex") else 1

    @property
    def matrix_flops(self) -> int:
        return 2 * self.real_products * prod(self.factors)

    @property
    def vector_flops(self) -> int:
        return self.extra_flops

    @property
    def formula(self) -> str:
        rest = f" + {self.vector_flops}" if self.vector_flops else ""
        return " × ".join(map(str, (2 * self.real_products, *self.factors))) + rest


@dataclass(frozen=True, slots=True)
class MatrixProduct(Matrix):
    """`batch` products of [m, k] by [k, n]. A right side shared by all rows is one product with a tall m."""

    m: int
    n: int
    k: int
    batch: int = 1

    @property
    def factors(self) -> tuple[int, ...]:
        return self.batch, self.m, self.n, self.k


@dataclass(frozen=True, slots=True)
class Convolution(Matrix):
    """The kernel is applied once per output position or, if transposed, once per input position."""

    batch: int
    in_channels: int
    out_channels: int
    kernel: tuple[int, ...]
    input_grid: tuple[int, ...]
    output_grid: tuple[int, ...]
    groups: int = 1
    transposed: bool = False

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.in_channels

    @property
    def factors(self) -> tuple[int, ...]:
        positions = prod(self.input_grid if self.transposed else self.output_grid)
        return self.batch, positions, self.out_channels, self.in_channels // self.groups, prod(self.kernel)


SOFTMAX_FLOPS = 5  # per element: maximum, subtraction, exponential, sum, division


@dataclass(frozen=True, slots=True)
class Attention(Matrix):
    """Scores and weighted sum over all query-key pairs, masked ones too, as the spelled-out form counts."""

    batch: int
    heads: int
    queries: int
    keys: int
    head_size: int
    value_size: int
    kv_heads: int
    causal: bool = False
    window: int = field(default=0, kw_only=True)
    """If not 0, each query sees at most this many keys. It lowers the time of a kernel, but not the count."""
    cache_dtype: str = field(default="", kw_only=True)
    """How keys and values are stored, if not in `dtype`."""
    latent: bool = field(default=False, kw_only=True)
    """Whether the values are the first `value_size` elements of the keys, as in a latent cache."""

    def splits_by(self, ranks: int) -> bool:
        """Each rank takes whole heads of queries, and whole heads of keys or a copy of one."""
        return not self.heads % ranks and not (self.kv_heads % ranks and ranks % self.kv_heads)

    @property
    def factors(self) -> tuple[int, ...]:
        return self.batch, self.heads, self.queries, self.keys, self.head_size + self.value_size

    @property
    def vector_flops(self) -> int:
        return SOFTMAX_FLOPS * self.batch * self.heads * self.queries * self.keys + self.extra_flops


@dataclass(frozen=True, slots=True)
class Experts(Matrix):
    """One layer's routed experts as a serving engine runs them: sorting, both products, and the weighted sum.

    Each token goes through `top_k` of the layer's `experts`, each `intermediate` wide on this device.
    """

    tokens: int
    top_k: int
    experts: int
    hidden: int
    intermediate: int
    gated: bool = True
    ep: int = field(default=1, kw_only=True)
    """The experts are spread over this many devices, and this is the work of one."""
    load: float = field(default=1, kw_only=True)
    """This device's rows, over an even share of them."""
    experts_read: float | None = field(default=None, kw_only=True)
    """How many of this device's experts are expected to get a row, if not all are equally likely."""

    @property
    def rows(self) -> int:
        """Pairs of a token and one of this device's experts."""
        return ceil(self.tokens * self.top_k * self.load / self.ep)

    @property
    def active_experts(self) -> float:
        """The expected number of experts whose weights this device reads."""
        if self.experts_read is not None:
            return self.experts_read
        idle = (1 - min(self.top_k / self.experts, 1)) ** self.tokens
        return max(self.experts / self.ep * (1 - idle), min(self.rows, 1))

    @property
    def factors(self) -> tuple[int, ...]:
        return self.rows, 2 + self.gated, self.hidden, self.intermediate


@dataclass(frozen=True, slots=True)
class Recurrent(Matrix):
    """Each gate multiplies the input and the hidden state at every step: 1 gate in an RNN, 4 in an LSTM."""

    steps: int
    batch: int
    input_size: int
    hidden_size: int
    gates: int
    directions: int = 1

    @property
    def factors(self) -> tuple[int, ...]:
        width = self.input_size + self.hidden_size
        return self.directions, self.steps, self.batch, self.gates * self.hidden_size, width


@dataclass(frozen=True, slots=True)
class Elementwise(Work):
    """The same few operations on each element. A function such as exp counts as one."""

    elements: int
    flops_each: int = 1

    @property
    def vector_flops(self) -> int:
        return self.elements * self.flops_each

    @property
    def formula(self) -> str:
        return f"{self.elements} × {self.flops_each}"


@dataclass(frozen=True, slots=True)
class Reduction(Work):
    """`rows` passes over `width` elements each: a sum, a pooling window, a softmax, a normalisation."""

    rows: int
    width: int
    flops_each: int = 1

    @property
    def vector_flops(self) -> int:
        return self.rows * self.width * self.flops_each

    @property
    def formula(self) -> str:
        return f"{self.rows} × {self.width} × {self.flops_each}"


@dataclass(frozen=True, slots=True)
class Copy(Work):
    """Moves or fills memory. A slice or look-up states `moved_bytes`, since it reads only what it takes."""


@dataclass(frozen=True, slots=True)
class Transpose(Copy):
    """A copy that changes the order of the elements, and so of the memory accesses."""


@dataclass(frozen=True, slots=True)
class Fused(Work):
    """Several pieces of work in one kernel, with nothing stored in between."""

    parts: tuple[Work, ...]

    @property
    def matrix_flops(self) -> int:
        return sum(part.matrix_flops for part in self.parts)

    @property
    def vector_flops(self) -> int:
        return sum(part.vector_flops for part in self.parts)

    @property
    def formula(self) -> str:
        return " + ".join(part.formula for part in self.parts if part.flops) or "no arithmetic"


@dataclass(frozen=True, slots=True)
class Launches(Fused):
    """Several kernels that one call launches in turn. Each states the bytes that it moves."""

    scratch_bytes: int = 0
    waiting_ns: int = 0
    """If not 0, the host waits for these kernels, and takes this long besides."""


@dataclass(frozen=True, slots=True)
class Collective(Work):
    """Among `ranks` devices that are `stride` apart. `bytes` is the whole buffer, as NCCL counts it."""

    kind: str
    bytes: int
    ranks: int
    stride: int = 1

    @property
    def formula(self) -> str:
        return f"{self.bytes} bytes among {self.ranks} devices"


@dataclass(frozen=True, slots=True)
class Given(Work):
    """A time that is already known: one for all devices, or one per device name or kind."""

    time_ns: int | Mapping[str, int]

    @property
    def formula(self) -> str:
        return "time given"


@dataclass(frozen=True, slots=True)
class Unknown(Work):
    """An op without a rule. It costs its bytes, and its time is marked a guess."""

    @property
    def formula(self) -> str:
        return "no rule: bytes only"


def pieces(work: Work) -> list[Work]:
    """The work itself, or all that is fused in it."""
    return [piece for part in work.parts for piece in pieces(part)] if isinstance(work, Fused) else [work]


def multiplying_in(work: Work, dtype: str, only: Collection[str] | None = None) -> Work:
    """With its matrix work in `dtype`: all of it, or what is in one of the types `only`."""
    if isinstance(work, Fused):
        return replace(work, parts=tuple(multiplying_in(part, dtype, only) for part in work.parts))
    if isinstance(work, Matrix) and (only is None or work.dtype in only):
        return replace(work, dtype=dtype)
    return work
