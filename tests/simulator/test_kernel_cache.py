import subprocess
import sys

PIECE = "from forerun.compiled import inlined\n\n@inlined\ndef piece():\n    return {}\n"
CALLER = """
from forerun.compiled import kernel
from piece import piece

@kernel
def whole():
    return piece()
"""


def test_an_edit_to_an_inlined_function_in_another_file_is_noticed(write, tmp_path):
    write("caller.py", CALLER)

    def answer_and_cache_hits(value):
        write("piece.py", PIECE.format(value))
        code = "from caller import whole; print(whole(), whole.stats.cache_hits.total())"
        return subprocess.check_output([sys.executable, "-B", "-c", code], cwd=tmp_path, text=True).split()

    assert [answer_and_cache_hits(value) for value in (1, 1, 2)] == [["1", "0"], ["1", "1"], ["2", "0"]]
