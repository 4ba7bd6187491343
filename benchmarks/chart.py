"""Draws compare.py's results."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

_SHOWN = {
    "inferq-int8": ("inferq, int8", "#23308f"),
    "inferq": ("inferq", "#4353d9"),
    "openvino": ("OpenVINO GenAI, default", "#777777"),
    "openvino-f32": ("OpenVINO GenAI, 32 bits", "#bbbbbb"),
}


def draw(seconds: dict[str, dict[str, float]], peer: str, path: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "inferq"}
    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    places = np.arange(len(seconds[peer]))
    shown = [name for name in _SHOWN if name in seconds]
    width = 0.84 / len(shown)
    for n, name in enumerate(shown):
        ratios = [time / seconds[name][workload] for workload, time in seconds[peer].items()]
        label, color = _SHOWN[name]
        bars = axes.bar(places + (n - (len(shown) - 1) / 2) * width, ratios, width, label=label, color=color)
        axes.bar_label(bars, fmt="%.1f", fontsize=9)
    axes.axhline(1, color="black", linewidth=1, linestyle="--", label="llama-server, tuned")
    axes.set_xticks(places, list(seconds[peer]))
    axes.set_ylabel("Times as fast as llama-server")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize=9)
    figure.savefig(path, metadata={"Date": None})
