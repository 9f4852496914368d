"""How long predictions and `recommend` take for training, as whole commands from cached traces.

    python benchmarks/training_speed.py DIR [--json]

DIR is as for training.py. Run nothing else meanwhile.
"""

import argparse
import json
import sys
from pathlib import Path

from serving_speed import timed


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()

    def forerun(command, config, devices, batch, flags=""):
        model = f"hf:{arguments.folder / 'configs' / config}"
        step = f"--mode train --on {devices}xh100-sxm --dim batch={batch} --dim seq=8192 {flags}"
        return timed(sys.executable, "-m", "forerun", command, model, *step.split())

    def predict(*question):
        """The first run may trace the model, or compile kernels."""
        return min(forerun("predict", *question) for _ in range(2))

    megatron = "--engine megatron --micro-batch 1"
    small, _ = predict("llama3-405b", 8, 8, f"{megatron} --tp 8")
    large, mib = predict("llama3-405b", 16384, 2048, f"{megatron} --tp 8 --pp 16 --virtual-stages 8")
    one, _ = predict("llama3-70b", 512, 1024, f"{megatron} --tp 4 --pp 4")
    search, search_mib = forerun("recommend", "llama3-70b", 512, 1024)
    if arguments.json:
        scale = {"small_s": small, "large_s": large, "ratio": large / small, "peak_mib": mib}
        layouts = {"predict_s": one, "recommend_s": search, "ratio": search / one, "peak_mib": search_mib}
        print(json.dumps({"scale": scale, "recommend": layouts}))
        return
    print(f"predict, 405B: {small:.1f} s on 8 GPUs, {large:.1f} s on 16,384")
    print(f"  ratio {large / small:.2f}, target 3; {mib:.0f} MiB, target 1,024")
    print(f"70B on 512 GPUs: predict {one:.1f} s, recommend {search:.1f} s in {search_mib:.0f} MiB")
    print(f"  ratio {search / one:.1f}, target 20")


if __name__ == "__main__":
    main()
