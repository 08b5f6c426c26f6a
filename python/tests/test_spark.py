"""Real PySpark with two executor processes, on the host device. It needs Java."""

import functools
import os
import shutil
import sys
from pathlib import Path

import pytest

import pinframe
from pinframe.spark import _selector_of, _Sharing, map_in_arrow

MIB = 1 << 20


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    pyspark = pytest.importorskip("pyspark.sql")
    if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
        pytest.skip("it needs Java")
    folder = tmp_path_factory.mktemp("spark")
    # Each executor gets one of two GPUs that do not exist, and runs two tasks on it.
    discovery = folder / "gpus.sh"
    discovery.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["70", "71"]}'\n""")
    discovery.chmod(0o755)
    settings = {
        "spark.master": "local-cluster[2,2,1024]",
        "spark.driver.host": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.local.dir": str(folder),
        "spark.sql.warehouse.dir": str(folder / "warehouse"),
        "spark.task.maxFailures": "1",
        "spark.worker.resource.gpu.amount": "1",
        "spark.worker.resource.gpu.discoveryScript": str(discovery),
        "spark.executor.resource.gpu.amount": "1",
        "spark.task.resource.gpu.amount": "0.5",
        "spark.scheduler.minRegisteredResourcesRatio": "1",
        "spark.cores.max": "4",
        "spark.sql.execution.arrow.maxRecordsPerBatch": "1000",
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        with pyspark.SparkSession.builder.config(map=settings).getOrCreate() as session:
            yield session


def test_every_row_is_mapped(spark):
    def keep_multiples_of_three(table):
        import numpy as np

        ids = np.from_dlpack(table["id"])
        return table.with_column("twice", ids * 2).filter(ids % 3 == 0)

    frame = spark.range(100_000, numPartitions=8).selectExpr("id", "string(id) as text")
    schema = "id long, text string, twice long"
    rows = map_in_arrow(frame, keep_multiples_of_three, schema, selector="host").collect()
    assert sorted(map(tuple, rows)) == [(it, str(it), it * 2) for it in range(0, 100_000, 3)]
    assert (
        map_in_arrow(
            frame.where("id < 0"), keep_multiples_of_three, schema, selector="host"
        ).count()
        == 0
    )


def test_the_manuals_example_takes_the_flights(spark, root):
    def add_speed_with_numpy(table):
        import numpy as np

        speed = np.from_dlpack(table["distance"]) / np.from_dlpack(table["air_time"]) * 60
        return table.with_column("speed", speed)

    example = {}
    manual = (root / "docs/python.md").read_text()
    exec(manual.partition("## Spark\n\n```python")[2].partition("```")[0], example)
    example["add_speed"] = add_speed_with_numpy
    example["map_in_arrow"] = functools.partial(map_in_arrow, selector="host")
    flights = spark.createDataFrame([(600, 120), (600, None)], "distance long, air_time long")
    speeds = sorted(str(row.speed) for row in example["with_speed"](flights).collect())
    assert speeds == ["300.0", "nan"]


def test_batches_merge_and_each_worker_has_one_device_with_its_share(spark):
    def describe(table):
        import time

        time.sleep(0.05)
        figures = table.device.statistics()
        described = {
            "executor": str(Path.cwd()),
            "worker": os.getpid(),
            "device": hash(table.device),
            "rows": len(table),
            "chunks": table.num_chunks,
            "device_budget": figures.device.budget,
            "host_budget": figures.host.budget,
        }
        return pinframe.from_columns({name: [value] for name, value in described.items()})

    names = ["worker", "device", "rows", "chunks", "device_budget", "host_budget"]
    schema = ", ".join(["executor string", *(f"{name} long" for name in names)])
    budgets = {"device_budget": 64 * MIB, "host_budget": 512 * MIB}
    frame = spark.range(16 * 25_000, numPartitions=16)
    rows = map_in_arrow(
        frame, describe, schema, batch_bytes=82_000, selector="host", **budgets
    ).collect()
    assert sorted(row.rows for row in rows) == [5000] * 16 + [10_000] * 32
    assert len({row.executor for row in rows}) == 2
    assert len({(row.worker, row.device) for row in rows}) == len({row.worker for row in rows}) < 16
    assert {(row.chunks, row.device_budget, row.host_budget) for row in rows} == {
        (1, 32 * MIB, 256 * MIB)
    }


def test_the_assigned_gpu_is_asked_for_and_there_is_no_fallback(spark):
    with pytest.raises(Exception, match=r"this worker has no cuda:7[01]"):
        map_in_arrow(spark.range(9), lambda table: table, "id long").collect()


def test_a_function_that_returns_no_table_is_told_so(spark):
    with pytest.raises(Exception, match=r"must return a pinframe\.Table"):
        map_in_arrow(spark.range(9), len, "id long", selector="host").collect()


@pytest.mark.parametrize(
    ("master", "cores", "executor_gpus", "task_gpus", "task_cores", "tasks"),
    [
        ("local", None, None, None, 1, (1, 1)),
        ("local[6, 2]", "2", None, None, 2, (3, 3)),
        ("local[*]", None, None, None, 1, (os.cpu_count(), os.cpu_count())),
        ("yarn", None, None, None, 1, (1, 1)),
        ("yarn", "16", "2", "0.25", 1, (8, 4)),
        ("yarn", "16", "1", "0.3", 1, (3, 3)),
        ("yarn", "2", "1", "0.25", 1, (2, 2)),
        ("yarn", "16", "4", "2", 1, (2, 1)),
    ],
)
def test_sharing_follows_sparks_settings(
    master, cores, executor_gpus, task_gpus, task_cores, tasks
):
    settings = {
        "spark.master": master,
        "spark.executor.cores": cores,
        "spark.executor.resource.gpu.amount": executor_gpus,
        "spark.task.resource.gpu.amount": task_gpus,
    }
    assert _Sharing.of(settings.get).tasks(task_cores) == tasks


def test_an_address_is_counted_among_the_visible_gpus(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert _selector_of("3") == "cuda:3"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    assert _selector_of("3") == "cuda:1"
    with pytest.raises(pinframe.DeviceUnavailableError):
        _selector_of("0")
