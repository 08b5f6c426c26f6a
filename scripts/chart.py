"""Draw the chart of docs/performance.md, or print its tables, from the benchmarks' JSON lines.

pinframe bench --json > bench.jsonl
python3 scripts/chart.py bench.jsonl
python3 scripts/chart.py bench.jsonl --tables --peers peers.jsonl
"""

import argparse
import json
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

Row = Mapping[str, Any]

DEFAULT_OUTPUT = Path(__file__).resolve().parent.parent / "docs/images/share-of-peak.svg"

# The chart's sections, with the label of each case in them.
SECTIONS = {
    "What each idea buys a download of tall": {
        "ladder/baseline": "baseline: ordinary memory",
        "ladder/pin-each-call": "pinning for each call",
        "ladder/pool-1-stream": "pinned pool, 1 stream",
        "ladder/pool-2-streams": "pinned pool, 2 streams",
        "ladder/pool-4-streams": "pinned pool, 4 streams",
        "ladder/pool-8-streams": "pinned pool, 8 streams",
        "ladder/packing": "packed on the link",
    },
    "Downloads": {
        "tall-download": "tall",
        "random-download": "random",
        "lineitem-download": "lineitem",
        "nested-download": "nested",
        "polars-lineitem-download": "lineitem, to Polars",
        "batches-download": "a stream of small batches",
        "tall-download-cold": "tall, first call",
    },
    "Uploads": {
        "tall-upload-pinned": "tall, from pinned memory",
        "tall-upload": "tall",
        "random-upload": "random",
        "lineitem-upload": "lineitem",
        "nested-upload": "nested",
        "polars-lineitem-upload": "lineitem, 1,000 Polars chunks",
        "batches-upload": "a stream of small batches",
    },
}
REFERENCES = {"ladder/baseline", "ladder/pin-each-call"}
# The cases in which several transfers share the device. They have a table, and no bar.
SHARING = ("fair-", "concurrent-", "duplex")
OWN_TABLES = (*SHARING, "load-", "real-")
# The cases that vary the conditions of packing. They stand only in its tables.
CONDITIONS = re.compile(r"tall-.*-(\d+-threads|busy-cores|long-kernel)")

WIDTH, MARGIN, ROW_HEIGHT, BAR_HEIGHT = 800, 20, 22, 14
BAR_MARGIN = (ROW_HEIGHT - BAR_HEIGHT) / 2
PLOT_LEFT, PLOT_WIDTH, PLOT_TOP = 240, 400, 88
SHARE_RIGHT, RATE_RIGHT = 700, WIDTH - MARGIN

# The chart paints its own background: a page's theme need not be the one that the browser reports.
STYLE = """
text { font: 13px system-ui, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.title { font-size: 17px; font-weight: bold }
.strong { font-weight: bold }
.muted { fill: #59636e }
.paper { fill: #ffffff; stroke: #d1d9e0 }
.grid { stroke: #d1d9e0 }
.pinframe { fill: #2f7ed8 }
.gain { fill: #8fc1f7 }
.reference { fill: #8c959f }
.ceiling { stroke: #d9590b; stroke-width: 2 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 }
  .muted { fill: #9198a1 }
  .paper { fill: #0d1117; stroke: #3d444d }
  .grid { stroke: #3d444d }
}
"""


def text(x: float, y: float, words: str, style: str = "plain", anchor: str = "start") -> str:
    return (
        f'<text x="{x:g}" y="{y:g}" class="{style}" text-anchor="{anchor}">{escape(words)}</text>'
    )


def vertical(x: float, top: float, bottom: float, style: str) -> str:
    return f'<path d="M{x:.1f} {top:g}V{bottom:g}" class="{style}"/>'


def bar(x: float, top: float, width: float, style: str) -> str:
    return (
        f'<rect x="{x:g}" y="{top:g}" width="{width:.1f}" height="{BAR_HEIGHT}" class="{style}"/>'
    )


def legend(top: float) -> list[str]:
    baseline = top + 12
    return [
        bar(MARGIN, top, BAR_HEIGHT, "pinframe"),
        text(MARGIN + 20, baseline, "pinframe", "muted"),
        bar(110, top, BAR_HEIGHT, "gain"),
        text(130, baseline, "gained by packing", "muted"),
        bar(260, top, BAR_HEIGHT, "reference"),
        text(280, baseline, "plain driver copies", "muted"),
        vertical(420, top - 2, top + BAR_HEIGHT + 2, "ceiling"),
        text(428, baseline, "ceiling: one large pinned copy, timed in the same run", "muted"),
    ]


def section(heading: str, bars: Mapping[str, Row], top: float, ticks: Sequence[float]) -> list[str]:
    def x_of(share: float) -> float:
        return PLOT_LEFT + PLOT_WIDTH * share / ticks[-1]

    parts = [text(MARGIN, top + 15, heading, "strong")]
    bottom = top + ROW_HEIGHT * (len(bars) + 1)
    parts += [vertical(x_of(tick), top + ROW_HEIGHT, bottom, "grid") for tick in ticks]
    for label, row in bars.items():
        top += ROW_HEIGHT
        share, ceiling = row["of_pcie_peak"], row["ceiling_gb_per_s"] / row["pcie_peak_gb_per_s"]
        style = "reference" if row["case"] in REFERENCES else "pinframe"
        unpacked, bar_top = share / max(1, row.get("over_unpacked", 1)), top + BAR_MARGIN
        style = "gain" if row["case"] == "ladder/packing" else style
        parts += [
            text(PLOT_LEFT - 10, top + 15, label, anchor="end"),
            bar(PLOT_LEFT, bar_top, x_of(share) - PLOT_LEFT, "gain"),
            bar(PLOT_LEFT, bar_top, x_of(unpacked) - PLOT_LEFT, style),
            vertical(x_of(ceiling), top + 1, top + ROW_HEIGHT - 1, "ceiling"),
            text(SHARE_RIGHT, top + 15, f"{share:.0%}", "strong", "end"),
            text(RATE_RIGHT, top + 15, f"{row['gb_per_s']:.1f} GB/s", "muted", "end"),
        ]
    return parts


def chart(rows: Sequence[Row]) -> str:
    by_case = {row["case"]: row for row in rows}
    sections = {
        heading: {label: by_case[case] for case, label in labels.items() if case in by_case}
        for heading, labels in SECTIONS.items()
    }
    drawn = [row for bars in sections.values() for row in bars.values()]
    if not drawn:
        raise ValueError("none of the chart's cases was measured")
    if any(row["of_pcie_peak"] is None for row in drawn):
        raise ValueError(f"{rows[0]['device']} has no known PCIe link to draw a share of")

    quarters = max(4, math.ceil(4 * max(row["of_pcie_peak"] for row in drawn)))
    ticks = [quarter / 4 for quarter in range(quarters + 1)]
    title = f"Share of PCIe peak on {card(rows[0])}"
    peak = f"Column bytes, over the link's nominal {drawn[0]['pcie_peak_gb_per_s']:.0f} GB/s."
    parts = [
        text(MARGIN, 32, title, "title"),
        text(MARGIN, 53, f"{peak} Whole calls with allocation: {method(rows)}.", "muted"),
        *legend(top=63),
    ]
    top = PLOT_TOP
    for heading, bars in sections.items():
        if bars:
            parts += section(heading, bars, top, ticks)
            top += ROW_HEIGHT * (len(bars) + 1) + 6
    for tick in ticks:
        x = PLOT_LEFT + PLOT_WIDTH * tick / ticks[-1]
        parts.append(text(x, top + 12, f"{tick:.0%}", "muted", "middle"))

    height = top + 28
    size = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">',
        f"<title>{escape(title)}</title>",
        f"<style>{STYLE}</style>",
        f'<rect x=".5" y=".5" width="{WIDTH - 1}" height="{height - 1}" rx="6" class="paper"/>',
    ]
    return "\n".join([*head, *parts, "</svg>", ""])


def card(row: Row) -> str:
    return str(row["device_name"]) if row["gpu"] else "the host device"


def method(rows: Sequence[Row]) -> str:
    scale = "" if rows[0]["scale"] == 1 else f", at scale {rows[0]['scale']:g}"
    return f"medians of {max(row['runs'] for row in rows)} runs{scale}"


def data_size(size: int) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size} B"


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} µs"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def spread(row: Row) -> str:
    if row["runs"] == 1:
        return "one run"
    return percent((row["max_seconds"] - row["min_seconds"]) / row["seconds"])


def microseconds(row: Row, field: str) -> str:
    return f"{row[field]:.1f} µs" if field in row else "-"


def cpu_time(row: Row, field: str) -> str:
    return "-" if row.get(field) is None else duration(row[field])


def unpacked_share(row: Row) -> str:
    return percent(row["of_ceiling"] / row["over_unpacked"]) if "over_unpacked" in row else "-"


def notes(row: Row) -> str:
    found = []
    if "p50_us" in row:
        found.append(f"p50 {row['p50_us']:.1f} µs, p99 {row['p99_us']:.1f} µs")
    if "setup_seconds" in row:
        found.append(f"setup {duration(row['setup_seconds'])}")
    if "kernels_per_s" in row:
        found.append(f"kernels at {percent(row['kernels_over_copies'])} of their rate by copies")
    if row.get("held_bytes"):
        found.append(f"holds {data_size(row['held_bytes'])}")
    return ", ".join(found)


Columns = Mapping[str, Callable[[Row], str]]

COMMON_COLUMNS: Columns = {
    "Case": lambda row: f"`{row['case']}`",
    "Data": lambda row: data_size(row["bytes"]),
    "Median": lambda row: duration(row["seconds"]),
    "Spread": spread,
    "GB/s": lambda row: f"{row['gb_per_s']:.2f}",
    "Ceiling, GB/s": lambda row: f"{row['ceiling_gb_per_s']:.1f}",
    "Of ceiling": lambda row: percent(row["of_ceiling"]),
}
BENCH_COLUMNS: Columns = {
    **COMMON_COLUMNS,
    "Unpacked": unpacked_share,
    "CPU": lambda row: cpu_time(row, "cpu_seconds"),
    "CPU, unpacked": lambda row: cpu_time(row, "unpacked_cpu_seconds"),
    "On the wire": lambda row: data_size(row["wire_bytes"]) if "wire_bytes" in row else "-",
    "Of PCIe peak": lambda row: percent(row["of_pcie_peak"]),
    "Over baseline": lambda row: f"{row['over_baseline']:.1f}x",
    "Notes": notes,
}
CONDITIONS_COLUMNS: Columns = {
    name: cell
    for name, cell in BENCH_COLUMNS.items()
    if name not in {"Data", "Of PCIe peak", "Over baseline", "Notes"}
}
REAL_COLUMNS: Columns = {
    **COMMON_COLUMNS,
    **{name: BENCH_COLUMNS[name] for name in ("CPU", "On the wire", "Notes")},
}
SHARING_COLUMNS: Columns = {
    **COMMON_COLUMNS,
    "Small, p50": lambda row: microseconds(row, "p50_us"),
    "Small, p99": lambda row: microseconds(row, "p99_us"),
    "Small transfers": lambda row: f"{row['latency_calls']:,}" if "latency_calls" in row else "-",
}
ON_DEVICE_COLUMNS: Columns = {
    "Read and written" if name == "Data" else name: cell for name, cell in COMMON_COLUMNS.items()
}
HANDOVER_COLUMNS: Columns = {
    **{name: COMMON_COLUMNS[name] for name in ("Case", "Data", "Median", "Spread")},
    "p99": lambda row: microseconds(row, "p99_us"),
}
PEER_COLUMNS: Columns = {
    **COMMON_COLUMNS,
    "First call, GB/s": lambda row: f"{row['first_gb_per_s']:.2f}",
}


def table(caption: str, columns: Columns, rows: Sequence[Row]) -> str:
    lines = [
        list(columns),
        ["---" if name in {"Case", "Notes"} else "---:" for name in columns],
        *([cell(row) for cell in columns.values()] for row in rows),
    ]
    body = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    return f"{caption} on {card(rows[0])}, {method(rows)}:\n\n{body}"


def tables(rows: Sequence[Row], peers: Sequence[Row]) -> str:
    found = []
    varied = [row for row in rows if CONDITIONS.fullmatch(row["case"])]
    alone = [row for row in rows if not row["case"].startswith(OWN_TABLES) and row not in varied]
    for direction in ("download", "upload"):
        if chosen := [row for row in alone if row["direction"] == direction]:
            found.append(table(f"{direction.capitalize()}s", BENCH_COLUMNS, chosen))
    real = [row for row in rows if row["case"].startswith("real-")]
    for data, form in dict.fromkeys((row["data"], row["form"]) for row in real):
        chosen = [row for row in real if (row["data"], row["form"]) == (data, form)]
        found.append(table(f"`{Path(data).name}` as {form}", REAL_COLUMNS, chosen))
    if varied:
        found.append(table("`tall` by threads and beside other work", CONDITIONS_COLUMNS, varied))
    if chosen := [row for row in rows if row["case"].startswith(SHARING)]:
        found.append(table("Transfers that share the device", SHARING_COLUMNS, chosen))
    if chosen := [row for row in rows if row["case"].startswith("load-")]:
        found.append(table("Loads of cached files", COMMON_COLUMNS, chosen))
    if chosen := [row for row in rows if row["direction"] is None and row["gb_per_s"]]:
        found.append(table("Reshapes, against a device-to-device copy,", ON_DEVICE_COLUMNS, chosen))
    if chosen := [row for row in rows if row["gb_per_s"] is None]:
        found.append(table("Handing data over", HANDOVER_COLUMNS, chosen))
    if peers:
        versions = ", ".join(" ".join(pair) for pair in peers[-1]["versions"].items())
        found.append(table(f"Peers ({versions})", PEER_COLUMNS, peers))
    return "\n\n".join(found)


def read_rows(path: Path) -> list[Row]:
    """Read one benchmark run: a caption names one device and one scale."""
    rows: list[Row] = []
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
        try:
            row = json.loads(line)
        except json.JSONDecodeError:
            row = None
        if not isinstance(row, dict):
            raise ValueError(f"{path}, line {number}: not a JSON object")
        if "skipped" not in row:
            rows.append(row)
    if not rows:
        raise ValueError(f"{path} is empty")
    # The ladder's references are timed once where they are slow.
    runs = {row["runs"] for row in rows if row["case"] not in REFERENCES}
    if (
        len({(row["device"], row["device_name"], row["scale"]) for row in rows}) > 1
        or len(runs) > 1
    ):
        raise ValueError(f"{path} mixes devices, scales or numbers of runs")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("bench", type=Path, help="the output of `pinframe bench --json`")
    parser.add_argument("--output", type=Path, default=DEFAULT_OUTPUT, help="the SVG to write")
    parser.add_argument("--tables", action="store_true", help="print Markdown, and draw nothing")
    parser.add_argument("--peers", type=Path, help="for --tables, the output of benches/peers.py")
    arguments = parser.parse_args()
    if arguments.peers and not arguments.tables:
        parser.error("--peers needs --tables")

    try:
        rows = read_rows(arguments.bench)
        if arguments.tables:
            print(tables(rows, read_rows(arguments.peers) if arguments.peers else []))
        else:
            svg = chart(rows)
            arguments.output.parent.mkdir(parents=True, exist_ok=True)
            arguments.output.write_text(svg, encoding="utf-8")
            print(arguments.output)
    except KeyError as error:
        sys.exit(f"chart.py: a row has no field {error}")
    except (OSError, ValueError) as error:
        sys.exit(f"chart.py: {error}")


if __name__ == "__main__":
    main()
