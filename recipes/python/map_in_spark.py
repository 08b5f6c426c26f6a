"""Run one step of a Spark job on the GPU, with Spark in local mode.

It needs Java, PySpark, pandas and pyarrow. Run it from the repository's root:

    python recipes/python/map_in_spark.py
"""

import os
import sys

from pyspark.sql import SparkSession

import pinframe
from pinframe import col
from pinframe.spark import map_in_arrow

FLIGHTS = "datasets/flights.parquet"


def start_spark() -> SparkSession:
    """Start a Spark that listens only on this machine, and whose workers use this Python."""
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    os.environ["PYSPARK_PYTHON"] = sys.executable
    return (
        SparkSession.builder.master("local[2]")
        .config("spark.driver.host", "127.0.0.1")
        .config("spark.driver.bindAddress", "127.0.0.1")
        .config("spark.ui.enabled", "false")
        .getOrCreate()
    )


def keep_fast_flights(table: pinframe.Table) -> pinframe.Table:
    """Spark's workers call this with some rows of one partition, which are on the GPU."""
    table = table.with_column("speed", col("distance") / col("air_time") * 60)
    return table.filter(col("speed") > 500).select(["carrier", "speed"])


def main() -> None:
    # On a cluster, leave `selector` out. Each task then uses the GPU that Spark assigned to it.
    selector = pinframe.default_device().info.selector

    with start_spark() as spark:
        # Spark cannot see which columns the function reads, so select them first.
        flights = spark.read.parquet(FLIGHTS).select("carrier", "distance", "air_time")
        schema = "carrier string, speed double"
        fast = map_in_arrow(flights, keep_fast_flights, schema, selector=selector)
        counts = fast.groupBy("carrier").count().orderBy("carrier").collect()
        print("flights over 500 mph:", ", ".join(f"{name} {count:,}" for name, count in counts))

        # Check the answer against Spark alone.
        expected = flights.where("distance / air_time * 60 > 500").groupBy("carrier").count()
        assert counts == expected.orderBy("carrier").collect()


if __name__ == "__main__":
    main()
