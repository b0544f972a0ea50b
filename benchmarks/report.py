"""Turn the JSON of `random_access.py` into the table of docs/performance.md and the README's chart.

python benchmarks/report.py RESULTS.json [CHART.png]
"""

import json
import sys
from pathlib import Path
from typing import Any

from workloads import CODEC, TORCHCODEC, VIDEO_PEERS, WORKLOADS

OURS = "hwdata"
HEADLINES = [
    "JPEG 640x480",
    "JPEG 1920x1080",
    "crops, JPEG 640x480",
    "crops, JPEG 1920x1080",
    "clips of 16, JPEG 640x480",
    "RGB-D, cached",
    "RGB-D crops, cached",
    "long-GOP H.264 1280x720, 8 frames a GOP",
    "depth",
]

Result = dict[str, Any]


def fastest(result: Result, among: Any) -> str | None:
    return max((name for name in result["rates"] if among(name)), key=result["rates"].get, default=None)


def ratio(result: Result, name: str | None, *, named: bool = False) -> str:
    if name not in result["rates"]:
        return ""
    value = result["rates"][OURS] / result["rates"][name]
    figure = f"{value:.2f}" if value < 3 else f"{value:.1f}"
    mark = "≠" if result["differences"].get(name) else ""
    return f"{f'**{figure}**' if value < 1 else figure}{mark}{f' {name}' if named else ''}"


def row(name: str, modalities: tuple[str, ...], result: Result) -> list[str]:
    rates, sizes = result["rates"], result["bytes_a_frame"]
    other_files = fastest(result, lambda peer: peer not in (OURS, CODEC, "DALI", *VIDEO_PEERS))
    ours, loose = (sum(sizes.get(prefix + kind, 0) for kind in modalities) / 1000 for prefix in ("", "loose "))
    cache = f" + {sizes['cache'] / 1000:.0f}" if "cached" in name or name.startswith("crops") else ""
    return [
        name,
        f"{rates[OURS]:,.0f}" if rates[OURS] > 30 else f"{rates[OURS]:.1f}",
        ratio(result, "loose files, OpenCV"),
        ratio(result, other_files, named=True).replace("loose files, ", "").replace(" of JPEG bytes", ""),
        ratio(result, "DALI"),
        ratio(result, TORCHCODEC[0]),
        ratio(result, fastest(result, VIDEO_PEERS.__contains__), named=True).replace("torchcodec ", ""),
        f"{rates[OURS] / rates[CODEC]:.0%}" if CODEC in rates else "",
        f"{ours:.0f}{cache} / {f'{loose:.0f}' if loose else '-'}" if ours else "",
    ]


def draw_chart(results: dict[str, Result], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8.6, 3.6), layout="constrained")
    for name in reversed(HEADLINES):
        rates = results[name]["rates"]
        peer = fastest(results[name], lambda peer: peer not in (OURS, CODEC, "DALI"))
        value = rates[OURS] / rates[peer]
        bars = axes.barh(name + ", uncached" * (name == "depth"), value, color="#2b7bba" if value > 1 else "#c0504d")
        dali = f"; {rates[OURS] / rates['DALI']:.1f}x DALI" if "DALI" in rates else ""
        axes.bar_label(bars, [f" {value:.1f}x {peer}{dali}"], fontsize=8.5)
    axes.axvline(1, color="#888", linewidth=0.8, zorder=0)
    axes.set_xlim(0, 1.55 * axes.get_xlim()[1])
    axes.set_xlabel("hwdata's rate over the fastest peer's; shuffled DataLoader, two workers")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    results = json.loads(Path(sys.argv[1]).read_text())
    titles = ["workload", "hwdata, /s", "OpenCV", "best from other files", "DALI", "torchcodec exact"]
    titles += ["best from the same MKV", "of the codec", "kB a frame"]
    rows = [row(load.name, load.modalities, results[load.name]) for load in WORKLOADS if load.name in results]
    for cells in (titles, ["---"] * len(titles), *rows):
        print(f"| {' | '.join(cells)} |")
    if sys.argv[2:]:
        draw_chart(results, Path(sys.argv[2]))


if __name__ == "__main__":
    main()
