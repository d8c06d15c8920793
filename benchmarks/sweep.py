"""Plots time to first token against load, from one replay at each load."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt

LOADS = (0.3, 0.5, 0.7, 0.85, 0.95)
LABELS = {
    "ours": "moriio-proxy",
    "vllm-router-default": "vllm-router, cache_aware",
    "vllm-router-p2": "vllm-router, power_of_two",
    "toy": "toy proxy",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to replay.")
    parser.add_argument("--output", type=Path, default=Path("ttft.svg"))
    opts, flags = parser.parse_known_args()
    replay = [sys.executable, str(Path(__file__).with_name("replay.py")), *LABELS, "--render=200"]
    sweeps = [
        json.loads(subprocess.check_output([*replay, f"--load={load}", *flags, "--json"]))["runs"]
        for load in LOADS
    ]

    plt.rcParams["svg.fonttype"] = "none"
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    for panel, statistic in zip(panels, ("mean", "p99"), strict=True):
        for name in sweeps[0]:
            seconds = [runs[name][0]["client"]["ttft_s"][statistic] for runs in sweeps]
            panel.plot(LOADS, seconds, marker="o", label=LABELS[name])
            print(statistic, name, *(f"{figure:.2f}" for figure in seconds))
        panel.set(title=f"Time to first token, {statistic}", xlabel="Prefill load")
        panel.set(ylabel="Model seconds", ylim=(0, None))
        panel.grid(alpha=0.3)
    panels[0].legend()
    figure.savefig(opts.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
