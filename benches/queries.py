"""Time questions about resident tables, by pinframe and by its peers as far as those are installed.

lineitem is the file that `pinframe bench --files FOLDER load-parquet` leaves. A run lasts from the
call until the answer is on the host, after runs that are not timed. Prints one JSON object a case.
A case that fails or is wrong has an `error`, and makes the exit status 1.
"""

import argparse
import importlib
import json
import math
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from datetime import date
from decimal import Decimal
from fnmatch import fnmatch
from functools import cache, partial, reduce
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

Figures = dict[str, Any]

FLIGHTS = Path(__file__).parent.parent / "datasets" / "flights.parquet"
WARM_UP_RUNS = 3
# A count takes microseconds, so it has this many calls for each run of the other cases.
COUNTS_PER_RUN = 100
APPENDS = 10_000
TOP_ROWS = 10

Q6_COLUMNS = ["l_shipdate", "l_discount", "l_quantity", "l_extendedprice"]
FIRST_DAY, END_DAY = date(1994, 1, 1), date(1995, 1, 1)
LEAST_DISCOUNT, MOST_DISCOUNT, END_QUANTITY = Decimal("0.05"), Decimal("0.07"), Decimal("24.00")
# pinframe and Polars round each product, of about 1,000, by up to 0.005. cuDF keeps every digit.
ROUNDING = 1e-5


def measure(ask: Callable[[], object], runs: int) -> Figures:
    for _ in range(WARM_UP_RUNS):
        answer = ask()
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        again = ask()
        seconds.append(time.perf_counter() - start)
        check(again, answer)
    median = statistics.median(seconds)
    return {"seconds": median, "least_seconds": min(seconds), "runs": runs, "answer": answer}


def check(answer: object, expected: object) -> None:
    if answer != expected:
        raise ValueError(f"the answer is {answer}, and should be {expected}")


def attempt(case: Callable[[], Figures]) -> Figures:
    try:
        return case()
    except Exception as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {error}"}


def host_column(path: Path, name: str) -> Any:
    return importlib.import_module("pyarrow.parquet").read_table(path, columns=[name])[name]


@cache
def resident(path: Path) -> Any:
    return importlib.import_module("pinframe").load(path)


def shape(table: Any) -> Figures:
    return {"rows": len(table), "chunks": table.num_chunks}


def q6_terms(col: Callable[[str], Any]) -> tuple[Any, Any]:
    """Returns TPC-H query 6's condition and product, which pinframe and Polars spell alike."""
    condition = (
        (col("l_shipdate") >= FIRST_DAY)
        & (col("l_shipdate") < END_DAY)
        & col("l_discount").is_between(LEAST_DISCOUNT, MOST_DISCOUNT)
        & (col("l_quantity") < END_QUANTITY)
    )
    return condition, col("l_extendedprice") * col("l_discount")


def q6_pinframe(path: Path, runs: int) -> Figures:
    table, col = resident(path), importlib.import_module("pinframe").col

    def ask() -> object:
        condition, product = q6_terms(col)
        return table.reduce(product.sum(), where=condition)[0]

    return measure(ask, runs) | shape(table) | {"bytes": table.select(Q6_COLUMNS).nbytes}


def q6_polars(path: Path, runs: int) -> Figures:
    polars = importlib.import_module("polars")
    frame = polars.read_parquet(path, columns=Q6_COLUMNS)

    def ask(engine: str) -> object:
        condition, product = q6_terms(polars.col)
        return frame.lazy().filter(condition).select(product.sum()).collect(engine=engine).item()

    ways = {engine: partial(ask, engine) for engine in ["in-memory", "streaming"]}
    return fastest(ways, runs) | {"rows": len(frame), "threads": polars.thread_pool_size()}


def q6_cudf(path: Path, runs: int) -> Figures:
    """cuDF reads these decimals into 64 bits. Its literals are made before the clock starts."""
    resources = importlib.import_module("rmm.mr")
    pool = resources.PoolMemoryResource(resources.CudaMemoryResource(), 0)
    resources.set_current_device_resource(pool)
    plc = importlib.import_module("pylibcudf")
    options = plc.io.parquet.ParquetReaderOptions.builder(plc.io.SourceInfo([str(path)])).build()
    options.set_column_names(Q6_COLUMNS)
    table = plc.io.parquet.read_parquet(options).tbl
    columns = table.columns()
    day, discount, quantity, price = range(len(Q6_COLUMNS))

    def literal(index: int, value: object) -> Any:
        one_row = plc.Column.from_scalar(plc.Scalar.from_py(value), 1)
        return plc.unary.cast(one_row, columns[index].type()).to_scalar()

    bounds = [
        (day, "GREATER_EQUAL", literal(day, FIRST_DAY)),
        (day, "LESS", literal(day, END_DAY)),
        (discount, "GREATER_EQUAL", literal(discount, LEAST_DISCOUNT)),
        (discount, "LESS_EQUAL", literal(discount, MOST_DISCOUNT)),
        (quantity, "LESS", literal(quantity, END_QUANTITY)),
    ]
    factors = plc.Table([columns[price], columns[discount]])
    binary, operators = plc.binaryop.binary_operation, plc.binaryop.BinaryOperator
    boolean = plc.DataType(plc.TypeId.BOOL8)
    product_type = plc.DataType(columns[price].type().id(), -4)
    # `to_py` takes no narrower decimal.
    total_type = plc.DataType(plc.TypeId.DECIMAL128, -4)

    def total(kept: Any) -> object:
        products = plc.unary.cast(binary(*kept.columns(), operators.MUL, product_type), total_type)
        return plc.reduce.reduce(products, plc.aggregation.sum(), total_type).to_py()

    def total_where(mask: Any) -> object:
        return total(plc.stream_compaction.apply_retention_mask(factors, mask))

    def by_operations() -> object:
        masks = [binary(columns[at], bound, operators[op], boolean) for at, op, bound in bounds]
        return total_where(reduce(lambda a, b: binary(a, b, operators.LOGICAL_AND, boolean), masks))

    @cache
    def tree() -> Any:
        ast = plc.expressions
        tests = [
            ast.Operation(ast.ASTOperator[op], ast.ColumnReference(at), ast.Literal(bound))
            for at, op, bound in bounds
        ]
        return reduce(partial(ast.Operation, ast.ASTOperator.LOGICAL_AND), tests)

    ways = {
        "operations": by_operations,
        "ast": lambda: total_where(plc.transform.compute_column(table, tree())),
        "jit": lambda: total_where(plc.transform.compute_column_jit(table, tree())),
        "filter": lambda: total(plc.stream_compaction.filter(table, tree(), factors)),
    }
    size = sum(plc.types.size_of(column.type()) * column.size() for column in columns)
    return fastest(ways, runs) | {"rows": table.num_rows(), "bytes": size}


def fastest(ways: Mapping[str, Callable[[], object]], runs: int) -> Figures:
    """Times each way, and takes the fastest of those that agree with the first that works."""
    tried = {name: attempt(partial(measure, ask, runs)) for name, ask in ways.items()}
    answers = {name: it["answer"] for name, it in tried.items() if "error" not in it}
    if not answers:
        return {"error": "no way works", "ways": tried}
    first = next(iter(answers.values()))
    agreeing = (name for name, answer in answers.items() if answer == first)
    best = min(agreeing, key=lambda name: tried[name]["seconds"])
    return tried[best] | {"way": best, "ways": tried}


def count_in(table: Any, path: Path, runs: int) -> Figures:
    col = importlib.import_module("pinframe").col
    figures = measure(lambda: table.count(where=col("arr_delay") > 60), runs * COUNTS_PER_RUN)
    delays = host_column(path, "arr_delay").drop_null().to_pylist()
    check(figures["answer"], sum(delay > 60 for delay in delays))
    return figures | shape(table)


def count(path: Path, runs: int) -> Figures:
    return count_in(resident(path).contiguous(), path, runs)


def count_grown(path: Path, runs: int) -> Figures:
    source = importlib.import_module("pyarrow.parquet").read_table(path).combine_chunks()
    cuts = (len(source) * index // APPENDS for index in range(APPENDS + 1))
    parts = [source.slice(start, stop - start) for start, stop in pairwise(cuts)]
    growing = importlib.import_module("pinframe").GrowingTable()
    start = time.perf_counter()
    for part in parts:
        growing.append(part)
    appends = {"appends": APPENDS, "appends_seconds": time.perf_counter() - start}
    return count_in(growing.snapshot(), path, runs) | appends


def top_k(by: str, path: Path, runs: int) -> Figures:
    """The time includes the download of the rows, with all their columns."""
    table, arrow = resident(path), importlib.import_module("pyarrow")
    figures = measure(lambda: arrow.table(table.top_k(TOP_ROWS, by=by))[by].to_pylist(), runs)
    values = host_column(path, by).drop_null()
    positions = importlib.import_module("pyarrow.compute").top_k_unstable(values, TOP_ROWS)
    check(figures["answer"], values.take(positions).to_pylist())
    return figures | shape(table)


def cases(
    lineitem: Path, flights: Path
) -> Iterator[tuple[str, list[str], Path, Callable[[Path, int], Figures]]]:
    """Gives each case's name, the libraries and the file that it needs, and its work."""
    own = ["pinframe", "pyarrow"]
    yield "q6-pinframe", ["pinframe"], lineitem, q6_pinframe
    yield "count", own, flights, count
    yield "count-grown", own, flights, count_grown
    yield "top-k-flights", own, flights, partial(top_k, "arr_delay")
    yield "top-k-lineitem", own, lineitem, partial(top_k, "l_extendedprice")
    # The peers come last, so that their threads and pools do not disturb the short cases.
    yield "q6-polars", ["polars"], lineitem, q6_polars
    yield "q6-cudf", ["pylibcudf"], lineitem, q6_cudf


def compare_revenue(case: str, revenue: Any, earlier: dict[str, Any]) -> Figures:
    for other, expected in earlier.items():
        is_rounding = "q6-cudf" in (case, other)
        if not (is_rounding and math.isclose(revenue, expected, rel_tol=ROUNDING)):
            check(revenue, expected)
    return {"agrees_with": list(earlier)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder given to --files")
    parser.add_argument("patterns", nargs="*", default=["*"], help="the cases, such as 'q6-*'")
    parser.add_argument("--runs", type=int, default=20, help="timed runs a case (default: 20)")
    parser.add_argument("--flights", type=Path, default=FLIGHTS, help="the file of flights")
    arguments = parser.parse_args()
    revenues: dict[str, Any] = {}
    has_failed = False
    lineitem = arguments.folder / "lineitem.parquet"
    for case, libraries, path, work in cases(lineitem, arguments.flights):
        if not any(fnmatch(case, pattern) for pattern in arguments.patterns):
            continue
        missing = [name for name in libraries if not find_spec(name)]
        if missing or not path.exists():
            print(f"{case} is skipped: it needs {', '.join(missing) or path}", file=sys.stderr)
            continue
        figures = attempt(partial(work, path, arguments.runs))
        if case.startswith("q6-") and "error" not in figures:
            figures |= attempt(partial(compare_revenue, case, figures["answer"], revenues))
            revenues[case] = figures["answer"]
        has_failed |= "error" in figures
        print(json.dumps({"case": case, **figures}, default=str), flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
