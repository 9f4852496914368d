"""How a training step is run: what trains, in which types, what is recomputed, and how devices share it."""

from typing import Literal, NamedTuple

POLICIES = ("none", "selective", "full")
"""What a layer recomputes in its backward pass."""
SCHEDULES = ("1f1b", "gpipe", "interleaved")


class Optimizer(NamedTuple):
    description: str
    moments: int
    """How many tensors like each parameter it keeps."""
    bits: int = 0
    """Of each moment, if that does not follow the weights."""


OPTIMIZERS = {
    "adamw": Optimizer("fused AdamW, with two moments", 2),
    "adamw-8bit": Optimizer("AdamW, with two moments", 2, 8),
    "adamw-32bit": Optimizer("AdamW, with two moments", 2, 32),
    "sgd": Optimizer("SGD, with a momentum", 1),
    "sgd-8bit": Optimizer("SGD, with a momentum", 1, 8),
    "lion": Optimizer("Lion, with one moment", 1),
    "lion-8bit": Optimizer("Lion, with one moment", 1, 8),
    "adafactor": Optimizer("Adafactor, with a moment for each row and each column", 0, 32),
}


class Recipe(NamedTuple):
    """An engine has one as its defaults. The user's choices replace the fields that `Bindings` has too."""

    optim: str = "adamw"
    lora: int = 0
    lora_targets: tuple[str, ...] = ()
    lora_dropout: float = 0
    as_peft: bool = False
    """Whether the adapters are a PEFT folder's, and so have its types and its way with names."""
    freeze: tuple[str, ...] = ()
    trainable: tuple[str, ...] = ()
    master_weights: bool = False
    gradient_dtype: str = ""
    """In which gradients are accumulated and reduced, if not in that of the weights."""
    loss: str = ""
    """Without a choice, it is as the model's code has it, and compiled if the model is."""
    fused_norms: bool = False
    attention: str = "flash"
    recompute: str = "none"
    """A policy, "auto", or a policy for each layer, with commas between."""
    recompute_layers: int = 0
    micro_batch: int = 0
    zero: int = 0
    shard_size: int = 0
    sequence_parallel: bool = True
    overlap: tuple[str, ...] = ("dp",)
    schedule: str = "1f1b"
    virtual_stages: int = 0

    style: Literal["torch", "fsdp", "megatron"] = "torch"
    """Whose buckets, buffers and meaning of selective recomputation it has."""
    fuses: bool = False
    """Whether light ops share kernels, and are computed again in place of being saved."""
    hides_backward_collectives: bool = False
    """Whether those of tensor parallelism run beside a product, even without `overlap`."""
    attention_kernel: str = "flash2"
    software: str = "eager"
    """These two choose among the constants that were fitted to whole runs."""

    @property
    def trains_a_part(self) -> bool:
        """Whether only some weights train, or only adapters."""
        return bool(self.lora or self.freeze or self.trainable)


FIELDS = Recipe._fields[: Recipe._fields.index("style")]
"""Those that the user can set."""


class Layout(NamedTuple):
    """Neighbouring devices share tensors. Then come the parts of a sequence, the copies, and the stages."""

    tp: int = 1
    cp: int = 1
    dp: int = 1
    pp: int = 1
    ep: int = 1
    """Whole experts are spread over this many of a stage's devices."""

    @property
    def stage(self) -> int:
        """How many devices each stage has."""
        return self.tp * self.cp * self.dp

    @property
    def devices(self) -> int:
        return self.stage * self.pp

    @property
    def expert_ranks(self) -> int:
        """How many devices share one copy of the experts."""
        return max(self.tp, self.ep)

    @property
    def flags(self) -> str:
        return " ".join(f"--{axis} {size}" for axis, size in self._asdict().items() if size > 1) or "--dp 1"


def flag_of(field: str) -> str:
    return f"--{field.replace('_', '-')}"
