"""Print the benchmarks' JSON lines as Markdown tables, for docs/performance.md.

pinframe bench --json > bench.jsonl
python3 scripts/tables.py bench.jsonl --peers peers.jsonl
"""

import argparse
import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

Row = Mapping[str, Any]

REFERENCES = {"ladder/baseline", "ladder/pin-each-call"}
# The cases in which several transfers share the device.
SHARING = ("fair-", "concurrent-", "duplex")
OWN_TABLES = (*SHARING, "load-", "real-", "train-")
# The cases that vary the conditions of packing. They stand only in its tables.
CONDITIONS = re.compile(r"tall-.*-(\d+-threads|busy-cores|long-kernel)")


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
TRAINING_COLUMNS: Columns = {
    **{name: COMMON_COLUMNS[name] for name in ("Case", "Data", "Median", "Spread")},
    "A step": lambda row: microseconds(row, "p50_us"),
    "Rows a second": lambda row: f"{row['rows_per_s']:,.0f}",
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
    if chosen := [row for row in alone if row["direction"] is None and row["gb_per_s"]]:
        found.append(table("Reshapes, against a device-to-device copy,", ON_DEVICE_COLUMNS, chosen))
    if chosen := [row for row in rows if row["gb_per_s"] is None]:
        found.append(table("Handing data over", HANDOVER_COLUMNS, chosen))
    if chosen := [row for row in rows if row["case"].startswith("train-")]:
        found.append(table("Epochs of training", TRAINING_COLUMNS, chosen))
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
    parser.add_argument("--peers", type=Path, help="the output of benches/peers.py")
    arguments = parser.parse_args()
    try:
        peers = read_rows(arguments.peers) if arguments.peers else []
        print(tables(read_rows(arguments.bench), peers))
    except KeyError as error:
        sys.exit(f"tables.py: a row has no field {error}")
    except (OSError, ValueError) as error:
        sys.exit(f"tables.py: {error}")


if __name__ == "__main__":
    main()
