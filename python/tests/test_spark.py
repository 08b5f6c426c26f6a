"""Spark's tasks, on the host device.

The `spark` fixture is real PySpark with two executor processes, which needs Java. `run_task` runs
one task in this process instead, since a real job is slow.
"""

import functools
import math
import os
import resource
import shutil
import sys
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

import pinframe
from pinframe import _native
from pinframe.spark import _selector_of, map_in_arrow

MIB = 1 << 20
GIB = 1 << 30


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
            # The JVM outlives the session, and would make a later one wait for a GPU.
            for key in settings:
                session.sparkContext._jvm.System.clearProperty(key)


def test_every_row_is_mapped(spark):
    def keep_multiples_of_three(table):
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
        speed = np.from_dlpack(table["distance"]) / np.from_dlpack(table["air_time"]) * 60
        return table.with_column("speed", speed)

    example = {}
    manual = (root / "docs/spark.md").read_text()
    exec(manual.partition("```python")[2].partition("```")[0], example)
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


def test_spark_gets_each_column_by_name_and_in_its_type(spark):
    moment = datetime(2020, 1, 2, 3, 4, 5, 6, timezone.utc)

    def scramble(table):
        pair = {"b": 2, "a": 1}
        columns = {
            "fare": [70],
            "ID": table["id"],
            "pairs": pa.array([[pair, None]]),
            "by_key": pa.array([[("k", pair)]], pa.map_(pa.large_string(), pa.scalar(pair).type)),
            "image": np.arange(4, dtype="float32").reshape(1, 2, 2),
            "score": np.array([0.5], "float32"),
            "label": pa.array(["x"], pa.string_view()).dictionary_encode(),
            "at": pa.array([moment], pa.timestamp("ns", "Asia/Tokyo")),
        }
        return pinframe.from_columns(columns)

    schema = """id long not null, fare long, at timestamp, label string, score double,
        image array<array<float>>, pairs array<struct<a: int not null, b: long>>,
        by_key map<string, struct<a: long, b: long>>"""
    [row] = map_in_arrow(spark.range(3, 4, 1, 1), scramble, schema, selector="host").collect()
    assert row.asDict(recursive=True) == {
        "id": 3,
        "fare": 70,
        "at": moment.astimezone().replace(tzinfo=None),
        "label": "x",
        "score": 0.5,
        "image": [[0, 1], [2, 3]],
        "pairs": [{"a": 1, "b": 2}, None],
        "by_key": {"k": {"a": 1, "b": 2}},
    }


def test_spark_reports_an_extra_column(spark):
    frame = spark.range(1, numPartitions=1).selectExpr("7L as fare", "id")
    with pytest.raises(Exception, match=r"pinframe\.InputError: .* column 'fare' that the schema"):
        map_in_arrow(frame, lambda table: table, "id long", selector="host").collect()


@pytest.fixture
def run_task(monkeypatch):
    """Gives the batches that Spark would get. The schema is given in Arrow's terms."""
    pyspark = pytest.importorskip("pyspark")
    from pyspark.sql.pandas.types import from_arrow_schema

    def run(function, schema, settings=(), task_cores=1, batches=1, **options):
        task = SimpleNamespace(resources=dict, cpus=lambda: math.ceil(task_cores))
        if isinstance(task_cores, Decimal):
            task.cpuAmount = lambda: task_cores
        monkeypatch.setattr(pyspark.TaskContext, "get", lambda: task)
        settings = {"master": "local", **dict(settings)}
        conf = {f"spark.{name}": value for name, value in settings.items()}
        frame = SimpleNamespace(
            sparkSession=SimpleNamespace(conf=conf),
            mapInArrow=lambda run, schema: SimpleNamespace(run=run, schema=schema),
        )
        struct = from_arrow_schema(pa.schema(schema), prefer_timestamp_ntz=True)
        mapped = map_in_arrow(frame, function, struct, selector="host", **options)
        return mapped.run(pa.record_batch({"id": [it]}) for it in range(batches))

    return run


@pytest.fixture
def returned(run_task):
    """What Spark gets of a function's result."""

    def run(result, schema, settings=()):
        table = pa.Table.from_batches(run_task(lambda _: pinframe.upload(result), schema, settings))
        table.validate(full=True)
        return table

    return run


def numbered(*names):
    return pa.table([[position] for position in range(len(names))], names=names)


def longs(*names):
    return [(name, pa.int64()) for name in names]


@pytest.mark.parametrize(
    ("given", "wanted", "positions"),
    [
        (["fare", "id"], ["id", "fare"], [1, 0]),
        (["FARE", "id"], ["Id", "fare"], [1, 0]),
        (["a", "A"], ["A", "a"], [1, 0]),
        (["a", "a", "b"], ["a", "a", "b"], [0, 1, 2]),
    ],
)
def test_columns_are_matched_by_name(returned, given, wanted, positions):
    table = returned(numbered(*given), longs(*wanted))
    assert (table.column_names, [it[0].as_py() for it in table.columns]) == (wanted, positions)


@pytest.mark.parametrize(
    ("given", "wanted", "message"),
    [
        (["id"], ["id", "fare"], "lacks the schema's column 'fare'"),
        (["tip", "id"], ["id"], "column 'tip' that the schema lacks"),
        (["a", "A"], ["a"], "column 'A' that the schema lacks"),
        (["a", "b", "a"], ["a", "a", "b"], "no single match for the schema's column 'a'"),
        (["a"], ["a", "A"], "no single match for the schema's column 'A'"),
    ],
)
def test_names_that_do_not_match_are_refused(returned, given, wanted, message):
    with pytest.raises(pinframe.InputError, match=message):
        returned(numbered(*given), longs(*wanted))


def test_case_counts_where_spark_says_so(returned):
    with pytest.raises(pinframe.InputError, match="lacks the schema's column 'id'"):
        returned(numbered("ID"), longs("id"), {"sql.caseSensitive": "TRUE"})


@pytest.mark.parametrize(
    ("nest", "wrap", "path"),
    [
        (lambda it: it, lambda it: it, "x"),
        (pa.list_, lambda it: [it, None], "x.element"),
        (lambda it: pa.map_(pa.string(), it), lambda it: [("k", it)], "x.value"),
        (lambda it: pa.map_(it, pa.string()), lambda it: [(it, "v")], "x.key"),
        (lambda it: pa.struct({"s": pa.list_(it)}), lambda it: {"s": [it]}, "x.s.element"),
    ],
)
def test_fields_are_matched_by_name_at_every_depth(returned, nest, wrap, path):
    def schema(*names):
        return pa.schema({"x": nest(pa.struct(longs(*names)))})

    result = pa.table({"x": [wrap({"a": 1, "b": 2}), None]}, schema("b", "a"))
    table = returned(result, schema("a", "b"))
    assert (table.schema, table.to_pylist()) == (schema("a", "b"), result.to_pylist())
    with pytest.raises(pinframe.InputError, match=f"lacks the schema's column '{path}.c'"):
        returned(result, schema("a", "b", "c"))
    with pytest.raises(pinframe.InputError, match=f"column '{path}.b' that the schema lacks"):
        returned(result, schema("a"))


REQUIRED = pa.field("a", pa.int64(), nullable=False)


@pytest.mark.parametrize(
    ("values", "field", "path"),
    [
        (pa.array([1, None]), REQUIRED, "a"),
        (pa.nulls(1), REQUIRED, "a"),
        (pa.DictionaryArray.from_arrays([0, 1], [1, None]), REQUIRED, "a"),
        (pa.array([[1, None]]), pa.field("a", pa.list_(REQUIRED)), "a.element"),
        (pa.array([{"a": 1}, {"a": None}, None]), pa.field("a", pa.struct([REQUIRED])), "a.a"),
    ],
)
def test_a_null_that_the_schema_forbids_is_refused(returned, values, field, path):
    with pytest.raises(pinframe.InputError, match=f"column '{path}' has nulls"):
        returned(pa.table({"a": values}), [field])


def tensors(shape, rows, **options):
    kind = pa.fixed_shape_tensor(pa.float32(), shape, **options)
    return pa.ExtensionArray.from_storage(kind, pa.array(rows, kind.storage_type))


INSTANT = pa.timestamp("us", "UTC")
FLOATS = pa.list_(pa.float32())
LONG_TEXT = "more than twelve bytes"


@pytest.mark.parametrize(
    ("values", "given", "wanted"),
    [
        ([0.1, math.inf], pa.float32(), pa.float64()),
        ([0.5, -math.inf], pa.float64(), pa.float32()),
        ([np.float16(1.5)], pa.float16(), pa.float32()),
        ([2.0], pa.float64(), pa.int32()),
        ([-(2**53)], pa.int64(), pa.float64()),
        ([2**63 - 1], pa.uint64(), pa.int64()),
        ([-128], pa.int64(), pa.int8()),
        ([5], pa.int64(), pa.decimal128(3, 2)),
        ([Decimal(5)], pa.decimal128(3, 2), pa.int32()),
        ([Decimal("1.5")], pa.decimal256(50, 3), pa.decimal128(2, 1)),
        (["a", LONG_TEXT], pa.string_view(), pa.string()),
        (["a"], pa.large_string(), pa.string()),
        (["a", "b", "a"], pa.dictionary(pa.int8(), pa.string()), pa.string()),
        ([b"ab"], pa.binary(2), pa.binary()),
        ([b"ab"], pa.binary_view(), pa.binary()),
        ([datetime(2020, 1, 2, 3, tzinfo=timezone.utc)], pa.timestamp("ns", "+09:00"), INSTANT),
        ([datetime(2020, 1, 2, 3, tzinfo=timezone.utc)], pa.timestamp("us", "+09:00"), INSTANT),
        ([datetime(2020, 1, 2, 3)], pa.timestamp("s"), pa.timestamp("us")),
        ([date(2020, 1, 2)], pa.date64(), pa.date32()),
        ([timedelta(microseconds=3)], pa.duration("ns"), pa.duration("us")),
        ([], pa.null(), pa.list_(pa.struct([REQUIRED]))),
        ([[1, 2], [3, None]], pa.list_(pa.float32(), 2), FLOATS),
        ([[[1], [2]]], pa.list_(pa.list_(pa.float32(), 1), 2), pa.list_(pa.list_(pa.float64()))),
        ([[1], []], pa.large_list(pa.int8()), FLOATS),
        ([[1], [2, 3]], pa.list_view(pa.float32()), FLOATS),
        ([[("k", 1)], []], pa.map_(pa.large_string(), pa.int8()), pa.map_(pa.string(), pa.int64())),
        ([{"a": 1}], pa.struct({"a": pa.int8()}), pa.struct([REQUIRED])),
    ],
    ids=str,
)
def test_a_column_is_converted_where_no_value_changes(returned, monkeypatch, values, given, wanted):
    # Most batches are then slices that start inside a byte of the bitmap.
    monkeypatch.setattr(pinframe.spark, "RETURNED_BATCH_ROWS", 3, raising=False)
    column = pa.array([*values, None] * 5, given)
    converted = returned(pa.table({"x": column}), {"x": wanted})["x"]
    assert (converted.type, converted.to_pylist()) == (wanted, column.to_pylist())


def test_nan_is_a_value_that_does_not_change(returned):
    converted = returned(pa.table({"x": [math.nan]}), {"x": pa.float32()})["x"]
    assert (converted.type, math.isnan(converted[0].as_py())) == (pa.float32(), True)


def test_a_tensor_has_one_array_for_each_dimension(returned, monkeypatch):
    monkeypatch.setattr(pinframe.spark, "RETURNED_BATCH_ROWS", 2, raising=False)
    result = pa.table({"x": tensors([2, 1, 3], [range(6), None, range(6, 12)])})
    assert returned(result, {"x": pa.list_(pa.list_(FLOATS))})["x"].to_pylist() == [
        [[[0, 1, 2]], [[3, 4, 5]]],
        None,
        [[[6, 7, 8]], [[9, 10, 11]]],
    ]


def test_values_that_no_row_shows_need_not_convert(returned):
    nulls = pa.array([False, True])
    columns = {
        "dictionary": pa.DictionaryArray.from_arrays([0, None], [1, 1000]),
        "list": pa.ListArray.from_arrays([0, 1, 2], [1, 1000], mask=nulls),
        "struct": pa.StructArray.from_arrays([[1, 1000]], ["a"], mask=nulls),
    }
    byte = pa.int8()
    schema = pa.schema(
        {"dictionary": byte, "list": pa.list_(byte), "struct": pa.struct({"a": byte})}
    )
    table = returned(pa.table(columns), schema)
    assert (table.schema, table.to_pylist()) == (schema, pa.table(columns).to_pylist())


@pytest.mark.parametrize(
    ("values", "wanted", "error"),
    [
        (pa.array([0.1]), pa.float32(), pinframe.InputError),
        (pa.array([1e300]), pa.float32(), pinframe.InputError),
        (pa.array([1.5]), pa.int64(), pinframe.InputError),
        (pa.array([math.nan]), pa.int64(), pinframe.InputError),
        (pa.array([2**53 + 1]), pa.float64(), pinframe.InputError),
        (pa.array([2**63], pa.uint64()), pa.int64(), pinframe.InputError),
        (pa.array([Decimal("1.25")]), pa.decimal128(9, 1), pinframe.InputError),
        (pa.array([1500], pa.timestamp("ns", "UTC")), INSTANT, pinframe.InputError),
        (pa.array([2**62], pa.duration("s")), pa.duration("us"), pinframe.InputError),
        (pa.array([0], pa.timestamp("us")), INSTANT, pinframe.WrongTypeError),
        (pa.array([0], INSTANT), pa.timestamp("us"), pinframe.WrongTypeError),
        (pa.array([0], pa.timestamp("us")), pa.date32(), pinframe.WrongTypeError),
        (pa.array([1]), INSTANT, pinframe.WrongTypeError),
        (pa.array([1]), pa.string(), pinframe.WrongTypeError),
        (pa.array([1]), pa.bool_(), pinframe.WrongTypeError),
        (pa.array(["1"]), pa.int64(), pinframe.WrongTypeError),
        (pa.array([b"a"]), pa.string(), pinframe.WrongTypeError),
        (pa.array([0.1]), pa.decimal128(9, 1), pinframe.WrongTypeError),
        (pa.array([[1]]), pa.int64(), pinframe.WrongTypeError),
        (pa.array([bytes(16)], pa.uuid()), pa.binary(), pinframe.WrongTypeError),
    ],
    ids=lambda it: str(getattr(it, "type", it)),
)
def test_a_change_of_value_or_meaning_is_refused(returned, values, wanted, error):
    with pytest.raises(error) as refusal:
        returned(pa.table({"x": values}), {"x": wanted})
    assert all(str(it) in str(refusal.value) for it in ("'x'", values.type, wanted))


def test_a_tensor_is_neither_flattened_nor_transposed(returned):
    with pytest.raises(pinframe.WrongTypeError, match=r"'x\.element' has fixed_size_list.* float$"):
        returned(pa.table({"x": tensors([1, 2], [[1, 2]])}), {"x": FLOATS})
    permuted = tensors([1, 2], [[1, 2]], permutation=[1, 0])
    with pytest.raises(pinframe.WrongTypeError, match=r"'x' has .*permutation=\[1,0\].* list<"):
        returned(pa.table({"x": permuted}), {"x": pa.list_(FLOATS)})


def test_a_union_in_a_null_struct_is_refused(returned):
    union = pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])])
    result = pa.table({"x": pa.StructArray.from_arrays([union], ["a"], mask=pa.array([True]))})
    with pytest.raises(pinframe.WrongTypeError, match=r"'x' has sparse_union.* struct<a: int64>"):
        returned(result, {"x": pa.struct(longs("a"))})


def test_an_extension_that_pyarrow_does_not_know_is_not_taken_for_its_storage(returned):
    month = pa.field("x", pa.int64(), metadata={"ARROW:extension:name": "test.month"})
    with pytest.raises(pinframe.WrongTypeError, match=r"'x' has extension<test\.month>.* int64"):
        returned(pa.table([[1]], pa.schema([month])), longs("x"))
    with pytest.raises(pinframe.WrongTypeError, match=r"'x' has extension<test\.month>.* list<"):
        returned(pa.table({"x": pa.array([[1]], pa.list_(month))}), {"x": pa.list_(pa.int64())})


@pytest.mark.parametrize("is_large", [False, True])
def test_a_column_that_has_its_type_is_not_copied(returned, is_large):
    rows = 10_000
    columns = {
        "number": pa.array(range(rows)),
        "text": pa.array(["a"] * rows, pa.large_string() if is_large else pa.string()),
        "nested": pa.array([[{"a": 1}], None] * (rows // 2)),
        "at": pa.array(range(rows), pa.timestamp("us", "+09:00")),
    }
    result = pa.table(columns)
    schema = pa.schema(reversed(list(result.schema)))
    before = pa.total_allocated_bytes()
    table = returned(result, schema, {"sql.execution.arrow.useLargeVarTypes": str(is_large)})
    assert pa.total_allocated_bytes() - before < rows // 8
    assert (table.column_names, table["text"].type) == (schema.names, columns["text"].type)


def test_results_of_differing_layouts_form_one_stream(run_task):
    text = pa.array(["a"])
    layouts = iter([text, text.dictionary_encode(), text.cast(pa.large_string()), pa.nulls(1)])
    batches = run_task(
        lambda _: pinframe.from_columns({"x": next(layouts)}),
        {"x": pa.string()},
        batches=4,
        batch_bytes=1,
    )
    assert pa.Table.from_batches(batches)["x"].to_pylist() == ["a", "a", "a", None]


def test_a_result_with_no_rows_needs_no_columns(run_task):
    assert list(run_task(lambda table: table[:0], longs("fare"))) == []


def test_a_result_larger_than_the_host_budget_streams_back(run_task):
    values = np.arange(4 * MIB)
    batches = run_task(
        lambda _: pinframe.from_columns({"x": values}), longs("x"), host_budget=16 * MIB
    )
    assert np.array_equal(np.concatenate([np.array(it["x"]) for it in batches]), values)


@pytest.fixture
def budgets(run_task, monkeypatch, tmp_path):
    """A task's budgets in MiB, in a container with 16 GiB that may run on 8 of 64 cores."""
    monkeypatch.setattr(_native, "memory_limit", lambda: 16 * GIB)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr("pinframe._spark_resources.CGROUP", tmp_path)
    monkeypatch.delenv("SPARK_WORKER_CORES", raising=False)

    def measure(settings, task_cores=1, **options):
        list(run_task(lambda table: table, longs("id"), settings, task_cores, **options))
        figures = pinframe.default_device().statistics()
        return figures.device.budget // MIB, figures.host.budget // MIB

    return measure


@pytest.mark.parametrize(
    ("master", "cores", "executor_gpus", "task_gpus", "task_cores", "tasks"),
    [
        ("local", None, None, None, 1, (1, 1)),
        ("local[6, 2]", "2", None, None, 2, (3, 3)),
        ("local[*]", None, None, None, 1, (8, 8)),
        ("local[2]", None, None, None, Decimal("0.5"), (4, 4)),
        ("local[3]", None, None, None, Decimal("1.5"), (2, 2)),
        ("local[1]", None, None, None, Decimal("0.1"), (10, 10)),
        ("spark://master", None, None, None, 1, (8, 8)),
        ("spark://master", "2", None, None, 1, (2, 8)),
        ("spark://master", "2", "1", "0.5", 1, (2, 2)),
        ("yarn", None, None, None, 1, (1, 1)),
        ("yarn", "16", "2", "0.25", 1, (8, 4)),
        ("yarn", "16", "1", "0.3", 1, (3, 3)),
        ("yarn", "2", "1", "0.25", 1, (2, 2)),
        ("yarn", "16", "4", "2", 1, (2, 1)),
    ],
)
def test_sharing_follows_sparks_settings(
    budgets, master, cores, executor_gpus, task_gpus, task_cores, tasks
):
    settings = {
        "master": master,
        "executor.cores": cores,
        "executor.resource.gpu.amount": executor_gpus,
        "task.resource.gpu.amount": task_gpus,
    }
    device, host = budgets(settings, task_cores, device_budget=1200 * MIB, host_budget=1200 * MIB)
    assert (1200 / host, 1200 / device) == tasks


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_all_cores_are_those_of_the_quota(budgets, tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert budgets({"master": "local[*]"}, host_budget=1200 * MIB)[1] == 1200 // cores


def test_a_standalone_worker_may_offer_more_cores_than_it_has(budgets, monkeypatch):
    monkeypatch.setenv("SPARK_WORKER_CORES", "12")
    assert budgets({"master": "spark://master"}, host_budget=1200 * MIB)[1] == 100


OFF_HEAP = {"memory.offHeap.enabled": "true", "memory.offHeap.size": str(2 * GIB)}


@pytest.mark.parametrize(
    ("master", "settings", "task_mib"),
    [
        ("local", {}, 15 * 1024),
        ("local[2]", {"driver.memory": "12G", "executor.memory": "2g"}, 2048),
        ("local", {"driver.memory": "20g"}, 2048),
        ("k8s://master", {"executor.memory": "12288"}, 4096),
        ("k8s://master", {"executor.memory": "12gb", **OFF_HEAP}, 2048),
        ("k8s://master", {"executor.memory": "12g", "memory.offHeap.size": "2g"}, 4096),
        ("spark://master", {"executor.memory": "8g"}, 1024),
        ("spark://master", {"executor.cores": "2", "executor.memory": "3g"}, 512),
        ("spark://master", {"executor.cores": "2", "executor.memory": "6g"}, 1024),
        ("spark://master", {"executor.cores": "2", "cores.max": "4"}, 3584),
        ("local-cluster[2,2,1024]", {}, 3584),
        ("yarn", {}, 384),
        ("yarn", {"executor.memory": "10g"}, 1024),
        ("yarn", {"executor.memory": "8g", "executor.memoryOverheadFactor": "0.25"}, 2048),
        ("yarn", {"executor.memoryOverhead": "1024", "executor.pyspark.memory": "2g"}, 3072),
    ],
)
def test_default_budgets_come_from_the_memory_beside_the_jvm(budgets, master, settings, task_mib):
    assert budgets({"master": master, **settings}) == (task_mib // 4, task_mib // 2)


def test_default_budgets_keep_to_the_workers_own_limit(budgets, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (2 * GIB, 2 * GIB))
    assert budgets({}) == (512, 1024)


def test_an_address_is_counted_among_the_visible_gpus(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert _selector_of("3") == "cuda:3"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    assert _selector_of("3") == "cuda:1"
    with pytest.raises(pinframe.DeviceUnavailableError):
        _selector_of("0")
