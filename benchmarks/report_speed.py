"""How long the HTML report and the what-ifs take for a large graph.

    python benchmarks/report_speed.py [--nodes N ...] [--json]

The page is driven in the Chromium on PATH, without a GPU. A time in the browser runs from the event to the
end of the frame that shows it, and is the median of several.
"""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

from onnx import TensorProto, helper
from playwright.sync_api import sync_playwright
from rows import benchmark_parser, print_rows

import forerun

FLAGS = ("--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-sync")
DEVICES = 4
CLUSTER = f"{DEVICES}xh100-sxm"
ROW = ("MatMul", "Relu", "Softmax", "Add", "Tanh")
TIMED = """async ([id, action]) => {
  const target = document.getElementById(id), start = performance.now();
  if (action.key) target.dispatchEvent(new KeyboardEvent("keydown", action));
  else if (action.text !== undefined) (target.value = action.text), target.dispatchEvent(new Event("input"));
  else target.querySelectorAll("button")[action.button].click();
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - start;
}"""
ACTIONS = {
    "zoom": [("tracks", {"key": key}) for key in "+" * 10 + "-" * 10],
    "select": [("tracks", {"key": "ArrowRight"})] * 9,
    "search": [("search", {"text": text}) for text in ("m", "ma", "matmul", "block7", "")],
    "sort": [("tree-head", {"button": column}) for column in (0, 2, 4, 6, 7)],
}


def chains(nodes):
    """One chain of layers on each device, each now and then reading its neighbour's."""
    made, placement, last = [], {}, ["x"] * DEVICES
    for index in range(nodes):
        chain, depth = index % DEVICES, index // DEVICES
        op = ROW[depth % len(ROW)]
        name = f"chain{chain}/block{depth // 100}/layer{depth // 5 % 20}/{op}"
        other = {"MatMul": ["w"], "Add": [last[chain - 1] if depth % 100 == 3 else "x"]}.get(op, [])
        made.append(helper.make_node(op, [last[chain], *other], [name], name=name))
        last[chain], placement[name] = name, f"h100-sxm:{chain}"
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1024, 1024]) for name in "xw"]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in last]
    workload = forerun.load(helper.make_model(helper.make_graph(made, "chains", inputs, outputs)))
    return workload.with_graph(workload.graph.with_devices(placement))


def timed(work):
    start = time.perf_counter()
    return work(), round(time.perf_counter() - start, 3)


def in_browser(path):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS).new_page()
        _, load_s = timed(lambda: (page.goto(path.as_uri()), page.wait_for_selector("body[data-ready]")))
        figures = {"load_s": load_s}
        for name, actions in ACTIONS.items():
            page.locator(f"#{actions[0][0]}").scroll_into_view_if_needed()
            if name == "sort":
                page.check("#flat")
            times = [page.evaluate(TIMED, action) for action in actions]
            figures |= {f"{name}_ms": round(statistics.median(times)), f"{name}_worst_ms": round(max(times))}
        return figures


def instance(nodes):
    prediction = forerun.predict(chains(nodes), on=CLUSTER)
    _, what_if_s = timed(lambda: prediction.what_would_help)
    page, write_s = timed(prediction.to_html)
    row = {"instance": f"{nodes} nodes", "what_if_s": what_if_s, "write_s": write_s}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.html")
        path.write_text(page, encoding="utf-8")
        return row | {"megabytes": round(path.stat().st_size / 1e6, 1)} | in_browser(path)


def main():
    parser = benchmark_parser(__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1000, 100_000])
    arguments = parser.parse_args()
    forerun.predict(chains(100), on=CLUSTER).to_html()  # loads the kernels and the templates
    print_rows(map(instance, arguments.nodes), arguments.json)


if __name__ == "__main__":
    main()
