"""Draw the README's two charts from the benchmarks' JSON lines. It needs matplotlib.

docs/performance.md has the commands that make those lines.
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

Row = Mapping[str, Any]

IMAGES = Path(__file__).resolve().parent.parent / "docs/images"
COLOURS = {"pinframe": "#1f6feb", "cuDF": "#8c959f"}
LINE_STYLES = ("-", "--", ":")
DIRECTIONS = {"upload": "From pyarrow to the GPU", "download": "From the GPU to pyarrow"}
WRITERS = {
    "once": "as it is",
    "snappy": "Snappy",
    "zstd": "Zstandard",
    "polars": "written by Polars",
    "duckdb": "written by DuckDB",
}


def read_rows(path: Path) -> list[Row]:
    rows = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [row for row in rows if "skipped" not in row]


def save(figure: Any, name: str) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    # Without a date, the same figures give the same file.
    figure.savefig(IMAGES / name, metadata={"Date": None, "Creator": None})


def draw_transfers(rows: Sequence[Row]) -> None:
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    tables = list(dict.fromkeys(row["data"] for row in rows))
    for axes, (direction, title) in zip(panels, DIRECTIONS.items(), strict=True):
        for library, form in (("pinframe", "arrow"), ("cuDF", "cudf")):
            for table, style in zip(tables, LINE_STYLES, strict=False):
                wanted = (f"table-{form}-{direction}", table)
                line = [row for row in rows if (row["case"], row["data"]) == wanted]
                sizes, rates = [it["bytes"] / 1e6 for it in line], [it["gb_per_s"] for it in line]
                label = f"{library}, {Path(table).stem}"
                axes.plot(sizes, rates, style, marker=".", color=COLOURS[library], label=label)
        axes.set(title=title, xlabel="Size of the table, MB", xscale="log")
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.grid(axis="y", alpha=0.3)
    panels[0].set(ylabel="GB/s", ylim=(0, None))
    panels[0].legend(frameon=False)
    figure.suptitle(f"Moving real tables, on {rows[0]['device_name']}", fontweight="bold")
    save(figure, "transfers.svg")


def draw_loads(rows: Sequence[Row], card: str) -> None:
    milliseconds = {row["case"]: 1e3 * row["seconds"] for row in rows}
    files = [case.removesuffix("/pinframe") for case in milliseconds if case.endswith("/pinframe")]
    times = {
        "pinframe": [milliseconds[f"{file}/pinframe"] for file in files],
        "cuDF": [
            min(milliseconds[f"{it}/{way}"] for way in ("cudf", "cudf-threads")) for it in files
        ],
    }
    figure, axes = plt.subplots(figsize=(9, 1 + 0.33 * len(files)), layout="constrained")
    for shift, (library, lengths) in zip((-0.2, 0.2), times.items(), strict=True):
        places = [place + shift for place in range(len(files))]
        bars = axes.barh(places, lengths, 0.4, color=COLOURS[library], label=library)
        axes.bar_label(bars, fmt="{:.0f}", padding=2, fontsize=8)
    labels = [", ".join(WRITERS.get(word, word) for word in file.split("-")) for file in files]
    axes.set_yticks(range(len(files)), labels)
    axes.set(xlabel="Milliseconds from the path to the GPU (less is better)")
    axes.set_ylim(len(files) - 0.5, -0.5)
    axes.legend(frameon=False)
    figure.suptitle(f"Loading Parquet, on {card}", fontweight="bold")
    save(figure, "parquet.svg")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transfers", type=Path, help="the output of benches/peers.py")
    parser.add_argument("loads", type=Path, help="the output of benches/load_peers.py")
    arguments = parser.parse_args()
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "pinframe"})
    transfers = read_rows(arguments.transfers)
    draw_transfers(transfers)
    draw_loads(read_rows(arguments.loads), transfers[0]["device_name"])


if __name__ == "__main__":
    main()
