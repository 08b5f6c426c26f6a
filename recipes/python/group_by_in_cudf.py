"""Group a table in cuDF and take the result back, without leaving the GPU.

It needs a GPU, pyarrow and pylibcudf, which comes with cuDF. Run it from the repository's root:

    python recipes/python/group_by_in_cudf.py
"""

import numpy as np
import pyarrow.parquet as pq
import pylibcudf as plc

import pinframe

FLIGHTS = "datasets/flights.parquet"


def delays_by_carrier(flights: pinframe.Table) -> pinframe.Table:
    # cuDF shares the columns' memory. `for_cudf` converts the types that it cannot import.
    shared = plc.Table.from_arrow(flights.select(["carrier", "arr_delay"]).for_cudf())
    carrier, delay = shared.columns()

    totals = [plc.aggregation.count(plc.types.NullPolicy.EXCLUDE), plc.aggregation.mean()]
    groups = plc.groupby.GroupBy(plc.Table([carrier]))
    keys, [results] = groups.aggregate([plc.groupby.GroupByRequest(delay, totals)])

    # pylibcudf's columns have no names, so they get them here. pinframe shares their memory too.
    names = ["carrier", "arrivals", "mean_delay"]
    columns = [*keys.columns(), *results.columns()]
    return pinframe.from_columns(dict(zip(names, columns, strict=True)))


def main() -> None:
    flights = pinframe.load(FLIGHTS, columns=["carrier", "arr_delay"])
    delays = delays_by_carrier(flights)
    for row in delays.top_k(3, by="mean_delay").to_arrow().to_pylist():
        print("{carrier}: {arrivals:,} arrivals, {mean_delay:.1f} minutes late".format(**row))

    # Check the answer against pyarrow. Neither library promises an order of the groups.
    on_host = pq.read_table(FLIGHTS).group_by("carrier")
    expected = on_host.aggregate([("arr_delay", "count"), ("arr_delay", "mean")]).sort_by("carrier")
    actual = delays.to_arrow().sort_by("carrier")
    assert actual["carrier"].to_pylist() == expected["carrier"].to_pylist()
    assert actual["arrivals"].to_pylist() == expected["arr_delay_count"].to_pylist()
    np.testing.assert_allclose(actual["mean_delay"], expected["arr_delay_mean"])


if __name__ == "__main__":
    main()
