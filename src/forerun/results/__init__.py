"""What a prediction, a measurement, a diff and a sweep hold, as readings of a timeline.

Each key of a command's `--json`, except `schema`, is an attribute of its result, and `to_dict()`
returns that JSON. Times are integer nanoseconds, sizes are integer bytes, and a multiply-add is two FLOPs.
Later releases only add keys.

`print(result)` shows the command's summary. If the command has `--report`, `to_html()` returns that page, and
a trusted notebook displays the result as the page. Each one adds about 2 MB to the notebook.

`forerun devices --json` has `devices` by name and `links`, with the fields of `Device` and `Link`. A device
from the catalogue also has its `title`, `link`, `sources` and `remarks`.
"""
