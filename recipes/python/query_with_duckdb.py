"""Send the rows of a DuckDB query to the GPU, and use a table on the GPU in SQL again.

It needs DuckDB and pyarrow. Run it from the repository's root:

    python recipes/python/query_with_duckdb.py
"""

import duckdb

import pinframe
from pinframe import col

FLIGHTS = "datasets/flights.parquet"


def main() -> None:
    connection = duckdb.connect()
    connection.read_parquet(FLIGHTS).create_view("flights")

    # pinframe uploads the rows while DuckDB produces them.
    query = connection.sql("SELECT dest, distance, air_time FROM flights WHERE origin = 'JFK'")
    table = pinframe.upload(query)

    # This runs on the GPU. A model or a kernel of your own could take its place.
    table = table.with_column("speed", col("distance") / col("air_time") * 60)
    fast = table.filter(col("speed") > 500)

    # DuckDB runs on the CPU, so each scan downloads the table. Give it only the columns it needs.
    connection.register("fast", fast.select(["dest", "speed"]))
    summary = "SELECT dest, count(*) AS n, max(speed) FROM {} GROUP BY dest ORDER BY n DESC, dest"
    destinations = connection.sql(summary.format("fast")).fetchall()
    for dest, flights, top_speed in destinations[:3]:
        print(f"{dest}: {flights:,} flights over 500 mph, and the fastest at {top_speed:.0f}")

    # Check the answer against DuckDB alone. Delete this when you adapt the recipe.
    connection.sql("""
        SELECT dest, distance / air_time * 60 AS speed FROM flights
        WHERE origin = 'JFK' AND speed > 500
    """).create_view("expected")
    assert destinations == connection.sql(summary.format("expected")).fetchall()


if __name__ == "__main__":
    main()
