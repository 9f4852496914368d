"""Generate the reference, and paste in what the manual's commands print today."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from scripts.manual import GENERATED
from scripts.manual.examples import PAGES, ROOT, Runner
from scripts.manual.fresh import fresh_processes

parser = argparse.ArgumentParser("python -m scripts.manual", description=__doc__)
parser.add_argument("pages", nargs="*", type=Path, help="paste on these pages alone")
parser.add_argument("--reference", action="store_true", help="paste nothing")
parser.add_argument(
    "--timed", action="store_true", help="also paste what is timed here; keep the machine idle"
)
arguments = parser.parse_args()

for name, generate in GENERATED.items():
    (ROOT / name).write_text(generate(), encoding="utf-8")
with fresh_processes() as fresh, TemporaryDirectory() as cache:
    runner = Runner(fresh, Path(cache), timed=arguments.timed)
    for page in () if arguments.reference else arguments.pages or PAGES:
        with TemporaryDirectory() as folder:
            before = page.read_text(encoding="utf-8")
            if (after := runner.pasted(before, Path(folder))) != before:
                page.write_text(after, encoding="utf-8")
                print(f"updated {page}")
