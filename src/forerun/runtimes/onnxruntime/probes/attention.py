"""Probes of the fused ops of language models."""

from forerun.formats.onnx.rules.common import MICROSOFT
from forerun.runtimes.onnxruntime.probes.bench import Bench
from forerun.runtimes.onnxruntime.probes.draws import Draw, recipe


@recipe(12, 2e5, 1e8, ("MultiHeadAttention", False), ("GroupQueryAttention", False), ("Attention", False))
@recipe(8, 5e4, 4e6, ("MultiHeadAttention", True), ("GroupQueryAttention", True))
def _attention(bench: Bench, draw: Draw, variant: tuple[str, bool]) -> None:
    """Size is in multiply-adds. A decoding step has one query, and adds its key to those of the past."""
    (op_type, decoding), heads, size = variant, draw.choice(4, 8, 12, 16), draw.choice(32, 64, 64, 128)
    pairs, width = draw.rest(heads, 2 * size), heads * size
    queries, keys = (1, max(pairs, 2)) if decoding else (max(round(pairs**0.5), 2),) * 2
    if op_type == "Attention":  # its projection is kept small, as that has a curve of its own
        inputs = bench.fresh(1, queries, 8), bench.weight(8, 3 * width), bench.weight(3 * width)
        bench.add(op_type, *inputs, domain=MICROSOFT, num_heads=heads)
        return
    shared = heads // draw.choice(1, 2, 4) if op_type == "GroupQueryAttention" else heads
    new = bench.fresh(1, queries, width), *(bench.fresh(1, queries, shared * size) for _ in range(2))
    past = [bench.fresh(1, shared, keys - 1, size) if decoding else "" for _ in range(2)]
    if op_type == "MultiHeadAttention":
        bench.add(
            op_type, *new, "", "", "", *past, domain=MICROSOFT, outputs=1 + 2 * decoding, num_heads=heads
        )
    else:
        lengths = bench.literal([keys - 1], "int32"), bench.literal(keys, "int32")
        bench.add(
            op_type, *new, *past, *lengths, domain=MICROSOFT, outputs=3, num_heads=heads, kv_num_heads=shared
        )


@recipe(7, 2e3, 5e5)
def _rotary(bench: Bench, draw: Draw) -> None:
    heads, size = draw.choice(4, 12, 32), draw.choice(64, 128)
    tokens = draw.rest(heads, size)
    inputs = bench.fresh(1, tokens, heads * size), bench.fresh(1, tokens, dtype="int64")
    bench.add(
        "RotaryEmbedding", *inputs, *(bench.weight(tokens, size // 2) for _ in range(2)), domain=MICROSOFT
    )


@recipe(6, 4e3, 4e5)
def _embedding(bench: Bench, draw: Draw) -> None:
    tokens, width = draw.rows(128, 1024)
    tables = bench.weight(2, width), bench.weight(tokens, width), "", bench.weight(width), bench.weight(width)
    bench.add(
        "EmbedLayerNormalization",
        bench.fresh(1, tokens, dtype="int32"),
        "",
        *tables,
        domain=MICROSOFT,
        outputs=2,
    )
