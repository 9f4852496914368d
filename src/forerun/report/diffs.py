"""A diff, for the terminal and for a pull request."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from rich.console import RenderableType

from forerun.report import markdown, wording
from forerun.report.terminal import literal, shortened, table
from forerun.results.diff import Diff, Difference, LayerDiff
from forerun.units import format_bytes, format_count, format_time

Format = Callable[[int], str]

_flops: Format = partial(format_count, unit="FLOP")
FIGURES: dict[str, tuple[str, Format]] = {
    "latency_ns": ("latency", format_time),
    "peak_bytes": ("peak memory", format_bytes),
    "flops": ("work", _flops),
    "parameters": ("parameters", format_count),
    "parameter_bytes": ("weights", format_bytes),
    "ops": ("ops", "{:,}".format),
}
_TOTAL_HEADINGS = ("", "old", "new", "change", "")
_LAYER_HEADINGS = ("layer", "", "time", "work", "weights", "outputs")
_TERMINAL_LAYERS, _MARKDOWN_LAYERS, _MOST_WARNINGS = 8, 30, 10


def signed(figure: Difference, write: Format) -> str:
    return ("+" if figure.change > 0 else "") + write(figure.change) if figure.change else ""


def relative(figure: Difference) -> str:
    if not figure.change or figure.relative is None:
        return ""
    return f"{figure.relative:+.1%}" if abs(figure.relative) >= 0.0005 else f"{100 * figure.relative:+.1g}%"


def diff_summary(diff: Diff, details: bool = False) -> list[RenderableType]:
    headline = literal(_headline(diff), "bold")
    blocks: list[RenderableType] = [headline, table((), [*_sides(diff, str), *_doubts(diff)])]
    blocks.append(table(_TOTAL_HEADINGS, _totals(diff)))
    if shown := diff.layers[: None if details else _TERMINAL_LAYERS]:
        blocks.append(table(_LAYER_HEADINGS, [_layer(layer, str, 48) for layer in shown], left=(0, 1)))
    return [*blocks, literal(_counts(diff, len(shown)))]


def _headline(diff: Diff) -> str:
    def change(key: str) -> str:
        figure, (label, write) = getattr(diff, key), FIGURES[key]
        amount = (relative(figure) or signed(figure, write)).lstrip("+-")
        return (
            f"{label} {'rose' if figure.change > 0 else 'fell'} by {amount}"
            if amount
            else f"{label} is unchanged"
        )

    return f"The {change('latency_ns')}, and the {change('peak_bytes')}."


def diff_markdown(diff: Diff, breaches: Sequence[str] = ()) -> str:
    latency = diff.latency_ns
    headline = relative(latency) or signed(latency, format_time) or "unchanged"
    blocks = [f"### forerun: latency {headline}"]
    alerts = [*(("failed", breach) for breach in breaches), *_doubts(diff)]
    blocks += [f"> **{label.capitalize()}:** {markdown.prose(text)}" for label, text in alerts]
    blocks.append("\n".join(f"- {label}: {text}" for label, text in _sides(diff, markdown.code)))
    blocks.append(markdown.table(_TOTAL_HEADINGS, _totals(diff)))
    shown = diff.layers[:_MARKDOWN_LAYERS]
    if shown:
        rows = [_layer(layer, markdown.code, 120) for layer in shown]
        blocks.append(markdown.table(_LAYER_HEADINGS, rows, left=2))
    blocks.append(_counts(diff, len(shown)))
    if warnings := diff.warnings[:_MOST_WARNINGS]:
        blocks.append("\n".join(f"- Warning: {markdown.prose(shortened(each, 500))}" for each in warnings))
    return "\n\n".join(blocks)


def _sides(diff: Diff, name: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    for label, side in (("old", diff.old), ("new", diff.new)):
        how = "measured" if side.measured else f"predicted ({name(side.cost_model)})"
        fit = "" if side.fits else ", where it does not fit"
        yield (
            label,
            f"{name(side.name)}, {how} on {name(wording.target(side.devices * side.stands_for))}{fit}",
        )


def _doubts(diff: Diff) -> Iterator[tuple[str, str]]:
    for mismatch in diff.mismatches:
        yield "not comparable", mismatch
    if doubted := [label for label, side in (("old", diff.old), ("new", diff.new)) if side.inaccurate]:
        yield "inaccurate", f"{' and '.join(doubted)}: some ops were guessed or have unknown shapes"


def _totals(diff: Diff) -> list[list[str]]:
    totals = ((label, write, getattr(diff, key)) for key, (label, write) in FIGURES.items())
    return [
        [label, write(figure.old), write(figure.new), signed(figure, write) or "none", relative(figure)]
        for label, write, figure in totals
        if figure.old or figure.new
    ]


def _layer(layer: LayerDiff, name: Callable[[str], str], most: int) -> list[str]:
    return [
        name(shortened(layer.name, most)),
        layer.status,
        signed(layer.time_ns, format_time),
        signed(layer.flops, _flops),
        signed(layer.weight_bytes, format_bytes),
        signed(layer.output_bytes, format_bytes),
    ]


def _counts(diff: Diff, shown: int) -> str:
    counts = Counter(layer.status for layer in diff.layers)
    parts = [f"{counts[status]:,} {status}" for status in sorted(counts)]
    rest = f" The {shown} largest changes are shown; --json has them all." if shown < len(diff.layers) else ""
    return f"Layers: {', '.join([*parts, f'{diff.unchanged_layers:,} unchanged'])}.{rest}"
