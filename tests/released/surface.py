"""What programs may rely on. Run this file to add today's names to those that were released."""

import inspect
import json
import re
from pathlib import Path

import typer

import forerun
from forerun.api.loading import LoadOptions
from forerun.api.measuring import MeasureOptions
from forerun.api.predicting import PricingOptions
from forerun.cli.main import app

RELEASED = Path(__file__).with_name("surface.json")
MANUAL = Path(__file__).parents[2] / "docs"
# Their keys are the user's own names.
BY_NAME = ("devices", "links")
FREE_FORM = ("placement", "time_by_op_ns", "rates", "overhead_bytes", "share_by_basis", "share_by_bound")


def python_names():
    """A class has the attributes that the manual shows."""
    code = re.findall(r"```.*?```|`[^`]*`", " ".join(p.read_text("utf-8") for p in MANUAL.glob("*.md")), re.S)
    documented = set(re.findall(r"\b[a-z]\w*", " ".join(code)))
    public = {name: getattr(forerun, name) for name in forerun.__all__ if name not in ("work", "InputError")}
    public |= {f"work.{name}": getattr(forerun.work, name) for name in forerun.work.__all__}
    for name, thing in public.items():
        members = set(inspect.signature(thing).parameters)
        if inspect.isclass(thing):
            own = [vars(base) for base in thing.__mro__ if base.__module__.startswith("forerun.")]
            members = members.union(*own) & documented
        yield name, members - {"options"}
    yield (
        "options",
        {key for kind in (LoadOptions, PricingOptions, MeasureOptions) for key in kind.__annotations__},
    )


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"forerun {name}", {flag for option in command.params for flag in option.opts if flag[0] == "-"}


def keys_of(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, path)}
    found = set()
    for key, item in value.items() if isinstance(value, dict) else ():
        is_table = key in BY_NAME and isinstance(item, dict)
        inner = () if key in FREE_FORM else keys_of([*item.values()] if is_table else item, f"{path}{key}.")
        found |= {path + key, *inner}
    return found


def json_keys():
    def chain(width):
        builder = forerun.GraphBuilder()
        x, w = builder.input("x", [8, 64]), builder.weight("w", [64, width])
        builder.add("b/y", "Relu", [builder.add("a/h", "MatMul", [x, w])])
        return builder.build()

    results = {
        "predict": forerun.predict(chain(64).with_devices({"b/y": "l4:1"}), "2xl4"),
        "optimize": forerun.optimize(chain(64), "l4", goal="memory", iterations=1),
        "diff": forerun.diff(chain(64), chain(128), "l4"),
        "sweep": forerun.sweep(chain(64), ["l4"], workers=1),
    }
    for name, result in results.items():
        yield f"forerun {name} --json", keys_of(result.to_dict())


def surface():
    return dict((*python_names(), *flags(), *json_keys()))


if __name__ == "__main__":
    known = json.loads(RELEASED.read_bytes()) if RELEASED.exists() else {}
    known |= {name: sorted({*known.get(name, ()), *members}) for name, members in surface().items()}
    lines = (f"{json.dumps(name)}: {json.dumps(members)}" for name, members in sorted(known.items()))
    RELEASED.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
