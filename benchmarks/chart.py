"""Draws the networks: `python -m benchmarks.chart TABLES.json CHART.svg`, after `--json`."""

import json
import math
import sys
from pathlib import Path

# The background is clear, and each of these can be read on white and on black.
INK, OURS, THEIRS = "#7d8590", "#2f81f7", "#d9771e"


def _relative_times(tables):
    """Pumice's and the WebGPU provider's, by model, dtype and batch."""
    rows = {}
    for titles, *others in tables:
        for row in others:
            rows.setdefault(tuple(row[:3]), {}).update(zip(titles, row, strict=True))

    def seconds(row, title):
        text = row.get(title, "")
        return float(text) if text[:1].isdigit() else math.inf

    def relative(row):
        best = min(seconds(row, "CUDA graph"), seconds(row, "torch.compile"))
        ratios = (seconds(row, title) / best for title in ("Pumice", "WebGPU"))
        return [ratio if 0 < ratio < math.inf else math.nan for ratio in ratios]

    return {key: relative(row) for key, row in rows.items()}


def draw(saved, path):
    from matplotlib import pyplot, ticker

    times = _relative_times(saved["tables"]["networks"])
    dtypes = list(dict.fromkeys(dtype for _, dtype, _ in times))
    labels = list(dict.fromkeys((model, batch) for model, _, batch in times))
    known = [1, *(x for pair in times.values() for x in pair if not math.isnan(x))]
    colours = ("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color")
    pyplot.rcParams.update(dict.fromkeys(colours, INK), **{"svg.hashsalt": "", "font.size": 9})
    size = 7.5, 1.3 + 0.25 * len(labels)
    figure, panels = pyplot.subplots(
        1, len(dtypes), figsize=size, sharex=True, sharey=True, layout="constrained"
    )
    for panel, dtype in zip(panels, dtypes, strict=True):
        ours, theirs = zip(*(times[model, dtype, batch] for model, batch in labels), strict=True)
        places = range(len(labels))
        panel.plot(ours, places, "o", color=OURS, label="Pumice")
        panel.plot(theirs, places, "D", color=THEIRS, markersize=5, label="onnxruntime WebGPU")
        panel.axvline(1, color=INK, linewidth=1, zorder=0, label="PyTorch best")
        panel.set(title=dtype, xscale="log", xlim=(min(known) / 1.3, max(known) * 1.3))
        panel.xaxis.set_major_locator(ticker.LogLocator(2))
        panel.xaxis.set_major_formatter("{x:g}")
        panel.minorticks_off()
        panel.set_yticks(places, [f"{model}, batch {batch}" for model, batch in labels])
        panel.set_ylim(len(labels) - 0.5, -0.5)
        panel.tick_params(axis="y", length=0)
        panel.grid(axis="y", color=INK, alpha=0.2)
        panel.spines[["top", "left", "right"]].set_visible(False)
    figure.legend(
        *panel.get_legend_handles_labels(), loc="outside upper right", ncols=3, frameon=False
    )
    figure.supxlabel(f"Time relative to PyTorch best, {saved['device']}. Left is faster.", size=9)
    figure.savefig(path, transparent=True, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
