"""The training loader: its order, its ranks, resuming, and how it ends."""

import contextlib
import gc
import itertools
import json
import pickle
import shutil
import sys
import types
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pinframe
from pinframe import DataLoader, TensorSpec, col

ROWS = 6000
# About a tenth of the rows of "id".
WINDOW = 5000
IDS = {"id": "id"}


def rows_of(ids):
    return pa.table(
        {
            "id": ids,
            "half": ids / 2,
            "word": [f"word {it % 7} of some length" for it in ids],
            "tokens": [list(range(it, it + it % 5)) for it in ids],
        }
    )


def write_folder(path, lengths, write=lambda rows, file: pq.write_table(rows, file, 100)):
    path.mkdir()
    for number, (start, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(lengths)])):
        rows = rows_of(np.arange(start, end + 1))[:-1]
        write(rows.cast(rows_of(np.arange(2)).schema), path / f"{number:03}")
    return path


def write_ipc(rows, file, compression=None):
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_file(file, rows.schema, options=options) as writer:
        writer.write_table(rows, max_chunksize=130)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("loader") / "rows", [3500, 0, 7, 1493, 1000])


@pytest.fixture(params=["table", "chunks", "parquet", "one group", "ipc", "lz4", "hdf5", "npz"])
def source(request, folder, tmp_path):
    ids, file = np.arange(ROWS), tmp_path / "file"
    match request.param:
        case "table":
            return pinframe.upload(rows_of(ids))
        case "chunks":
            chunks = pa.Table.from_batches(rows_of(ids).to_batches(700))
            return pinframe.upload(chunks, merge=False)
        case "parquet":
            return folder
        case "one group":
            pq.write_table(rows_of(ids), file)
        case "ipc":
            write_folder(file, [5000, 0, 1000], write_ipc)
        case "lz4":
            write_ipc(rows_of(ids), file, "lz4")
        case "hdf5":
            with h5py.File(file, "w") as written:
                written.create_dataset("id", data=ids, chunks=64, compression="gzip")
        case "npz":
            with file.open("wb") as written:
                np.savez_compressed(written, id=ids)
    return file


def steps_of(loader):
    return [batch["id"].to_numpy().tolist() for batch in loader]


def ids_of(loader):
    return [row for step in steps_of(loader) for row in step]


def shuffled(source, batch_size=64, **options):
    defaults = {"shuffle": True, "tensors": IDS, "window_bytes": WINDOW}
    return DataLoader(source, batch_size, **defaults | options)


@pytest.mark.parametrize("window_bytes", [None, WINDOW])
def test_each_epoch_has_each_row_once_in_an_order_of_its_own(source, window_bytes):
    loader = shuffled(source, window_bytes=window_bytes)
    first, second = steps_of(loader), steps_of(loader)
    assert (len(loader), loader.num_rows, loader.epoch) == (94, ROWS, 2)
    for steps in (first, second):
        assert [len(step) for step in steps] == [64] * 93 + [48]
        assert sorted(itertools.chain(*steps)) == list(range(ROWS))
    assert first != second
    loader.set_epoch(1)
    assert steps_of(loader) == second
    assert steps_of(shuffled(source, window_bytes=window_bytes)) == first
    assert steps_of(shuffled(source, window_bytes=window_bytes, seed=1)) != first
    assert ids_of(shuffled(source, window_bytes=window_bytes, shuffle=False)) == list(range(ROWS))


@pytest.mark.parametrize("decoder", ["host", "device"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_batch_is_a_table_of_whole_rows(folder, shuffle, decoder):
    loader = DataLoader(folder, 500, shuffle, window_bytes=100_000, decoder=decoder)
    rows = pa.concat_tables(batch.to_arrow() for batch in loader)
    assert rows.sort_by("id").to_pydict() == rows_of(np.arange(ROWS)).to_pydict()
    assert (rows["id"].to_pylist() != list(range(ROWS))) == shuffle


def test_the_order_does_not_follow_the_decoder_or_free_memory(folder):
    tight = pinframe.Device(device_budget=8 << 20)
    expected = steps_of(shuffled(folder))
    assert steps_of(shuffled(folder, decoder="device")) == expected
    assert steps_of(shuffled(folder, device=tight)) == expected


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("window_bytes", [None, WINDOW])
@pytest.mark.parametrize(("batch_size", "world_size"), [(64, 3), (857, 7), (2999, 2)])
def test_ranks_take_equally_many_steps(folder, batch_size, world_size, window_bytes, drop_last):
    options = {"world_size": world_size, "window_bytes": window_bytes, "drop_last": drop_last}
    loaders = [shuffled(folder, batch_size, rank=it, **options) for it in range(world_size)]
    ranks = [steps_of(loader) for loader in loaders]
    assert {len(steps) for steps in ranks} == {len(loader) for loader in loaders}
    assert len({len(steps) for steps in ranks}) == 1
    steps = list(itertools.chain(*ranks))
    assert all((batch_size if drop_last else 1) <= len(step) <= batch_size for step in steps)
    rows = list(itertools.chain(*steps))
    left_out = ROWS % (batch_size * world_size) if drop_last else 0
    assert len(rows) == len(set(rows) & set(range(ROWS))) == ROWS - left_out


def loaded_bytes(device):
    statistics = device.statistics()
    return statistics.bytes_decoded_on_host + statistics.bytes_decoded_on_device


def test_a_rank_or_a_resumed_pass_loads_only_its_share_and_small_data_loads_once(folder):
    device = pinframe.Device()

    def bytes_of_pass(loader):
        before = loaded_bytes(device)
        steps_of(loader)
        return loaded_bytes(device) - before

    loader = shuffled(folder, device=device)
    whole = bytes_of_pass(loader)
    assert bytes_of_pass(shuffled(folder, device=device, rank=2, world_size=4)) < 0.3 * whole
    loader.load_state_dict(loader.state_dict() | {"step": 90})
    assert 0 < bytes_of_pass(loader) < 0.15 * whole
    small = shuffled(folder, device=device, window_bytes=None)
    assert (bytes_of_pass(small) > 0, bytes_of_pass(small)) == (True, 0)


def test_ranks_default_to_those_of_torch_distributed(folder, monkeypatch):
    started = types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        get_rank=lambda: 1,
        get_world_size=lambda: 3,
    )
    alone, second = steps_of(shuffled(folder)), steps_of(shuffled(folder, rank=1, world_size=3))
    monkeypatch.setitem(sys.modules, "torch.distributed", started)
    assert steps_of(shuffled(folder)) == second
    assert steps_of(shuffled(folder, world_size=1)) == alone
    with pytest.raises(pinframe.InputError, match="needs this process's rank"):
        shuffled(folder, world_size=2)


@pytest.mark.parametrize("taken", [0, 1, 37, 93])
def test_a_state_resumes_at_the_next_batch(source, taken):
    loader = shuffled(source)
    epochs = [steps_of(loader) for _ in range(3)]
    loader.set_epoch(1)
    assert steps_of(itertools.islice(loader, taken)) == epochs[1][:taken]
    state = json.loads(json.dumps(loader.state_dict()))
    for sets_epoch in (False, True):
        resumed = shuffled(source)
        resumed.load_state_dict(state)
        if sets_epoch:
            resumed.set_epoch(resumed.epoch)
        assert resumed.state_dict() == state
        assert [steps_of(resumed), steps_of(resumed)] == [epochs[1][taken:], epochs[2]]


def test_a_state_at_an_epochs_end_repeats_nothing(folder):
    loader, resumed = shuffled(folder), shuffled(folder)
    states = [loader.state_dict() for _ in loader]
    after = loader.state_dict()
    second = steps_of(loader)
    for state in (states[-1], after):
        resumed.load_state_dict(state)
        assert (resumed.epoch, steps_of(resumed)) == (1, second)
    resumed.load_state_dict(states[-1])
    resumed.set_epoch(0)
    assert [steps_of(resumed), steps_of(resumed)] == [[], second]


def test_one_ranks_state_serves_all_and_the_files_may_move(folder, tmp_path):
    first = shuffled(folder, rank=0, world_size=2)
    next(iter(first))
    other = shuffled(shutil.copytree(folder, tmp_path / "moved"), rank=1, world_size=2)
    other.load_state_dict(first.state_dict())
    assert steps_of(other) == steps_of(shuffled(folder, rank=1, world_size=2))[1:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_size": 32}, "has batch_size 64, and this loader has 32"),
        ({"seed": 1}, "seed"),
        ({"shuffle": False}, "shuffle"),
        ({"drop_last": True}, "drop_last"),
        ({"rank": 0, "world_size": 2}, "world_size"),
        ({"window_bytes": 2 * WINDOW}, "window_bytes"),
        ({"rows": slice(1, None)}, "other data, with 6000 rows and not 5999"),
        ({"filter": col("id") >= 0}, "another filter"),
    ],
)
def test_a_state_of_other_settings_is_refused(folder, change, message):
    with pytest.raises(pinframe.InputError, match=message):
        shuffled(folder, **change).load_state_dict(shuffled(folder).state_dict())


def test_a_state_of_other_values_is_refused(tmp_path):
    for number, ids in enumerate([np.arange(ROWS), np.arange(ROWS)[::-1]]):
        np.savez(tmp_path / f"{number}.npz", id=ids)
    files = sorted(tmp_path.iterdir())
    for one, other in (files, map(pinframe.load, files)):
        with pytest.raises(pinframe.InputError, match="other data"):
            shuffled(one).load_state_dict(shuffled(other).state_dict())


def test_a_damaged_or_later_state_is_refused_and_changes_nothing(folder):
    loader = shuffled(folder)
    state = loader.state_dict()
    for damaged, message in [
        (state | {"version": 2}, "version 2"),
        (state | {"step": 95}, "step 95 of 94"),
        (state | {"epoch": -1}, "no state"),
        (state | {"data": "x"}, "no state"),
        ({}, "lacks"),
    ]:
        with pytest.raises(pinframe.InputError, match=message):
            loader.load_state_dict(damaged)
    assert loader.state_dict() == state


def test_stored_states_resume_with_the_rows_that_their_release_would_have_given(root):
    stored = json.loads((root / "python/tests/loader_states.json").read_text())
    flights = root / "datasets/flights.parquet"
    columns = ["flight", "tailnum", "dep_delay"]
    for case in stored:
        source = pinframe.load(flights) if case["is_resident"] else flights
        loader = DataLoader(source, 8, True, 3, columns=columns, **case["options"])
        loader.load_state_dict(case["state"])
        assert next(iter(loader))["flight"].to_numpy().tolist() == case["next"]
    assert len(stored) == 3


def test_sorted_labels_are_mixed(tmp_path):
    labels = np.repeat(np.arange(100), 1000)
    pq.write_table(pa.table({"id": labels}), tmp_path / "sorted", 250)

    def distinct(window_bytes):
        loader = shuffled(tmp_path / "sorted", 500, window_bytes=window_bytes)
        return np.mean([len(set(step)) for step in steps_of(loader)])

    # A uniform shuffle gives 99.3. A tenth of the rows are 40 row groups, of 34 labels on average.
    assert distinct(None) > 99
    assert distinct(labels.nbytes // 10) > 30


@pytest.mark.parametrize("window_bytes", [None, 2000])
def test_a_filter_leaves_ranks_and_resuming_exact(source, window_bytes):
    condition = (col("id") > 1234) & ~col("id").is_between(2000, 4500) & (col("id") % 3 == 0)
    expected = [it for it in range(1235, ROWS) if not 2000 <= it <= 4500 and it % 3 == 0]
    options = {"filter": condition, "window_bytes": window_bytes, "world_size": 2}
    loaders = [shuffled(source, 10, rank=rank, **options) for rank in range(2)]
    ranks = [steps_of(loader) for loader in loaders]
    assert len(ranks[0]) == len(ranks[1]) == len(loaders[0]) == -(-len(expected) // 20)
    assert sorted(row for steps in ranks for step in steps for row in step) == expected
    loaders[1].load_state_dict(loaders[0].state_dict() | {"epoch": 0, "step": 29})
    assert steps_of(loaders[1]) == ranks[1][29:]


def test_the_options_of_a_load_apply(tmp_path):
    for part in range(3):
        (tmp_path / f"part={part}").mkdir()
        rows = rows_of(np.arange(1000 * part, 1000 * part + 1000))
        pq.write_table(rows, tmp_path / f"part={part}/rows.parquet", 100)
    loader = DataLoader(
        tmp_path,
        50,
        shuffle=True,
        window_bytes=2000,
        columns=["part", "half"],
        rows=slice(500, 2900),
        filter=(col("part") != 1) & col("word").starts_with("word 3"),
        cast_types={"float64": "float32"},
    )
    rows = pa.concat_tables(batch.to_arrow() for batch in loader).sort_by("half")
    ids = [it for it in range(500, 2900) if it // 1000 != 1 and it % 7 == 3]
    assert rows.to_pydict() == {"part": [it // 1000 for it in ids], "half": [it / 2 for it in ids]}
    assert rows.schema.field("half").type == pa.float32()


@pytest.mark.parametrize("kind", ["file", "frame", "table"])
def test_a_pandas_index_follows_its_rows(kind, tmp_path):
    values = pd.array([None, *range(1, 300)], dtype="Int64")
    frame = pd.DataFrame({"x": values}, index=pd.RangeIndex(100, 700, 2, name="key"))
    frame.to_parquet(tmp_path / "frame")
    source = {"file": tmp_path / "frame", "frame": frame, "table": pinframe.upload(frame)}[kind]
    batches = [batch.to_pandas() for batch in DataLoader(source, 70, shuffle=True)]
    rows = pd.concat(it if it.index.name else it.set_index("key") for it in batches)
    pd.testing.assert_frame_equal(rows.sort_index(), frame, check_index_type=False)


@pytest.mark.parametrize("batch_size", [7, 64])
def test_each_tensor_has_a_form_of_its_own(folder, batch_size):
    words = [f"word {it} of some length" for it in range(6, 0, -1)]
    tensors = {
        "id": TensorSpec.column("id", dtype="int32"),
        "x": ["half", "id"],
        "word": TensorSpec.codes("word", words, unknown=99),
        "padded": TensorSpec.pad("tokens", 3, value=-1),
        "longest": TensorSpec.pad("tokens"),
        "lengths": TensorSpec.lengths("tokens"),
        "items": TensorSpec.items("tokens"),
        "offsets": TensorSpec.offsets("tokens"),
    }
    options = {"tensors": tensors, "dtype": "float32", "window_bytes": 30_000, "rows": range(1000)}
    seen = 0
    for batch in DataLoader(folder, batch_size, shuffle=True, **options):
        batch = {name: tensor.to_numpy() for name, tensor in batch.items()}
        ids = batch["id"]
        tokens = [list(range(it, it + it % 5)) for it in ids]
        longest = max(map(len, tokens))
        assert [batch[it].dtype for it in ("id", "x", "word")] == ["int32", "float32", "int64"]
        assert batch["x"].tolist() == [[it / 2, it] for it in ids]
        assert batch["word"].tolist() == [6 - it % 7 if it % 7 else 99 for it in ids]
        assert batch["padded"].tolist() == [[*it, -1, -1, -1][:3] for it in tokens]
        assert batch["longest"].tolist() == [(it + [0] * 4)[:longest] for it in tokens]
        assert batch["lengths"].tolist() == list(ids % 5)
        assert batch["items"].tolist() == list(itertools.chain(*tokens))
        assert batch["offsets"].tolist()[: len(ids)] == [0, *np.cumsum(ids % 5)[:-1]]
        seen += len(ids)
    assert seen == 1000


def test_images_keep_their_shape_and_are_scaled(tmp_path):
    images = np.random.default_rng(1).integers(0, 256, (300, 3, 5, 5), dtype="uint8")
    with h5py.File(tmp_path / "images", "w") as file:
        file["image"], file["id"] = images, np.arange(300)
    tensors = {"x": TensorSpec.column("image", dtype="float32", scale=0.5, shift=-1), **IDS}
    loader = shuffled(tmp_path / "images", 9, tensors=tensors, dataset="/")
    batches = [(batch["x"].to_numpy(), batch["id"].to_numpy()) for batch in loader]
    assert len(batches) == 34
    for x, ids in batches:
        np.testing.assert_array_equal(x, images[ids] * 0.5 - 1)


def test_tensors_are_aligned_and_the_callers_own(device):
    # Before 2.2, NumPy makes whatever it takes through DLPack read-only.
    library = pytest.importorskip(*(["torch"] if device.is_gpu else ["numpy", "2.2"]))
    table = pinframe.from_columns({"id": np.arange(100, dtype="int8")})
    for shuffle in (False, True):
        loader = DataLoader(table, 7, shuffle, tensors={"a": "id", "b": "id"})
        kept = []
        for batch in loader:
            changed = library.from_dlpack(batch["a"])
            address = changed.data_ptr() if device.is_gpu else changed.ctypes.data
            assert address % 64 == 0
            changed += 1
            kept.append((changed, library.from_dlpack(batch["b"])))
        assert all((changed == other + 1).all() for changed, other in kept)
        assert sorted(it for _, other in kept for it in other.tolist()) == list(range(100))
    assert table["id"].to_numpy().tolist() == list(range(100))


@pytest.mark.parametrize("condition", [None, col("id") >= 1000])
@pytest.mark.parametrize("window_bytes", [None, WINDOW])
def test_a_null_is_nan_a_fill_or_an_error_that_names_the_sources_row(
    tmp_path, window_bytes, condition
):
    ids = np.arange(ROWS)
    pq.write_table(pa.table({"id": ids, "x": pa.array(ids, mask=ids == 4321)}), tmp_path / "f", 100)

    def values(**options):
        options |= {"tensors": {"id": "x"}, "window_bytes": window_bytes, "filter": condition}
        return np.array(ids_of(shuffled(tmp_path / "f", **options)))

    assert np.isnan(values(dtype="float64")).sum() == (values(fill=-1) == -1).sum() == 1
    with pytest.raises(pinframe.InputError, match=r"\b4321\b"):
        values()


@pytest.mark.parametrize("condition", [None, col("id") >= 1000])
def test_a_cast_at_load_names_the_sources_row(tmp_path, condition):
    ids = np.arange(ROWS)
    pq.write_table(pa.table({"id": np.where(ids == 4321, 1 << 40, ids)}), tmp_path / "f", 100)
    with pytest.raises(pinframe.InputError, match=r"\b4321\b"):
        steps_of(shuffled(tmp_path / "f", cast_types={"int64": "int32"}, filter=condition))


def test_lists_must_be_equally_long_in_all_batches(tmp_path):
    pq.write_table(pa.table({"id": [[1, 2]] * 600 + [[1, 2, 3]] * 600}), tmp_path / "f", 100)
    with pytest.raises(pinframe.Error, match=r"row 600 .* length 3.*pad"):
        steps_of(shuffled(tmp_path / "f", 100, shuffle=False))


def test_a_code_means_one_thing_in_all_batches(tmp_path):
    parts = [["b", "a"] * 300, ["c", "b"] * 300]
    tables = [pa.table({"word": pa.array(words).dictionary_encode()}) for words in parts]
    for number, table in enumerate(tables):
        pq.write_table(table, tmp_path / str(number), 100)
    own = {"id": TensorSpec.codes("word")}
    for source, window_bytes in [(tmp_path, None), (tmp_path / "0", 1000)]:
        with pytest.raises(pinframe.InputError, match="list of categories"):
            DataLoader(source, 50, tensors=own, window_bytes=window_bytes)
    assert ids_of(DataLoader(tmp_path / "1", 50, tensors=own)) == [0, 1] * 300
    chunks = pinframe.upload(pa.concat_tables(tables), merge=False)
    codes = ids_of(DataLoader(chunks, 50, tensors=own, window_bytes=100))
    assert codes == [0, 1] * 300 + [2, 0] * 300
    listed = {"id": TensorSpec.codes("word", ["a", "b", "c"])}
    codes = ids_of(DataLoader(tmp_path, 50, tensors=listed, window_bytes=1000))
    assert codes == [1, 0] * 300 + [2, 1] * 300


def test_an_enum_needs_no_list(tmp_path):
    pl = pytest.importorskip("polars")
    for number, words in enumerate([["z", "y"], ["x", "z"]]):
        frame = pl.DataFrame({"word": pl.Series(words * 300, dtype=pl.Enum(["x", "y", "z"]))})
        frame.write_parquet(tmp_path / str(number), row_group_size=100)
    loader = DataLoader(tmp_path, 50, tensors={"id": TensorSpec.codes("word")}, window_bytes=200)
    assert ids_of(loader) == [2, 1] * 300 + [0, 2] * 300


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, pinframe.InputError, "batch_size"),
        ({"batch_size": 1.5}, pinframe.InputError, "batch_size"),
        ({"window_bytes": 0}, pinframe.InputError, "window_bytes"),
        ({"seed": -1}, pinframe.InputError, "seed"),
        ({"rank": 2, "world_size": 2}, pinframe.InputError, "rank 2"),
        ({"batch_size": 1, "rank": 0, "world_size": 7}, pinframe.InputError, "drop_last"),
        ({"rank": 0, "world_size": ROWS + 1}, pinframe.InputError, "not empty"),
        ({"tensors": ["id"]}, pinframe.WrongTypeError, "dict"),
        ({"tensors": {"x": {"id", "half"}}}, pinframe.WrongTypeError, "list of names"),
        ({"tensors": {"x": 3}}, pinframe.WrongTypeError, "the tensor 'x'"),
        ({"tensors": {"x": "word"}}, pinframe.Error, "word"),
        ({"tensors": {"x": "missing"}}, pinframe.Error, "missing"),
        ({"tensors": None, "dtype": "float32"}, pinframe.InputError, "tensors"),
        ({"filter": "id > 3"}, pinframe.WrongTypeError, "expression"),
    ],
)
def test_wrong_settings_are_refused_before_any_epoch(folder, options, error, message):
    with pytest.raises(error, match=message):
        shuffled(folder, **options)


def test_data_without_rows_has_no_steps(folder):
    for options in ({"rows": slice(0, 0)}, {"filter": col("id") < 0}):
        for source in (folder, pinframe.load(folder)):
            loader = shuffled(source, **options)
            assert (len(loader), list(loader), list(loader)) == (0, [], [])


@pytest.mark.parametrize("damage", ["pages", "removed", "rewritten"])
def test_a_bad_file_ends_the_epoch_with_its_error(tmp_path, damage, eventually):
    device = pinframe.Device()
    path = write_folder(tmp_path / "rows", [1000] * 6)
    if damage == "pages":
        with (path / "004").open("r+b") as file:
            file.seek(4)
            file.write(b"\xff" * 64)
    loader = shuffled(path, device=device, shuffle=False)
    if damage == "removed":
        (path / "004").unlink()
    elif damage == "rewritten":
        pq.write_table(rows_of(np.arange(999)), path / "004")
    steps = 0
    with pytest.raises(pinframe.BadFileError, match="004"):
        for steps, _ in enumerate(map(len, loader), 1):  # noqa: B007
            pass
    assert 50 < steps == loader.state_dict()["step"] <= 4000 // 64
    eventually(lambda: device.statistics().device.used == 0)


def threads_of_loaders():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            names.append((task / "comm").read_text().strip())
    return [name for name in names if name in ("pinframe-steps", "pinframe-window")]


@pytest.mark.parametrize("ending", ["break", "raise", "unused"])
def test_leaving_the_loop_releases_everything(folder, ending, eventually):
    device = pinframe.Device()
    loader = shuffled(folder, device=device)
    gc.collect()
    if ending == "unused":
        iter(loader)
    try:
        for _ in map(len, loader if ending != "unused" else []):
            assert threads_of_loaders()
            if ending == "raise":
                raise KeyboardInterrupt
            break
    except KeyboardInterrupt:
        assert ending == "raise"
    eventually(lambda: (threads_of_loaders(), device.statistics().device.used) == ([], 0))
    assert len(steps_of(loader)) == 94


def test_memory_is_the_same_at_ten_times_the_data(tmp_path):
    pq.write_table(pa.table({"id": np.arange(400_000)}), tmp_path / "0", 20_000)
    for copies in (2, 20):
        device, window = pinframe.Device(), 1 << 20
        options = {"tensors": IDS, "window_bytes": window, "device": device}
        loader = DataLoader([tmp_path / "0"] * copies, 1000, True, **options)
        assert sum(len(batch["id"]) for batch in loader) == 400_000 * copies
        assert device.statistics().device.peak < 5 * window


def test_a_budget_for_one_window_is_enough_and_less_is_refused(tmp_path):
    np.savez(tmp_path / "id.npz", id=np.arange(2_000_000))
    options = {"tensors": {"id": "id"}, "window_bytes": 4_000_000}
    device = pinframe.Device(device_budget=7_000_000)
    loader = DataLoader(tmp_path / "id.npz", 10_000, True, device=device, **options)
    assert sum(int(batch["id"].to_numpy().sum()) for batch in loader) == 1_999_999_000_000
    with pytest.raises(pinframe.InputError, match="lower window_bytes"):
        DataLoader(tmp_path / "id.npz", 10, device=pinframe.Device(device_budget=10**6), **options)


def test_ctrl_c_and_exit_are_clean_in_mid_epoch(folder, run_python):
    output = run_python(f"""
        import signal, threading, pinframe
        loader = pinframe.DataLoader({str(folder)!r}, 5, True, window_bytes=2000)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            while True:
                for batch in loader:
                    pass
        except KeyboardInterrupt:
            print("interrupted")
        unfinished = iter(loader)
        print(len(next(unfinished)))
        threading.Thread(target=lambda: [list(loader) for _ in range(999)], daemon=True).start()
    """)
    assert output.split() == ["interrupted", "5"]


@pytest.mark.gpu
def test_batches_do_not_wait_for_the_models_stream(folder):
    torch = pytest.importorskip("torch")
    loader = shuffled(folder)
    expected = steps_of(loader)
    loader.set_epoch(0)
    # Some seconds of one thread's work, which leaves the GPU free for other streams.
    torch.cuda._sleep(8_000_000_000)
    ended = torch.cuda.Event()
    ended.record()
    assert sum(len(torch.from_dlpack(batch["id"])) for batch in loader) == ROWS
    loader.set_epoch(0)
    kept = [torch.from_dlpack(batch["id"]) for batch in loader]
    assert not ended.query()
    assert [step.tolist() for step in kept] == expected


@pytest.mark.parametrize("decoder", ["host", "device"])
def test_loading_ahead_never_takes_the_memory_that_the_steps_need(tmp_path, decoder):
    # Each part of a row group brings whole pages, so the device's decoder takes all that it finds.
    rows = 100_000
    items = np.random.default_rng(2).random(16 * rows, dtype="float32")
    lists = pa.ListArray.from_arrays(np.arange(rows + 1, dtype="int32") * 16, items)
    pq.write_table(pa.table({"id": np.arange(rows), "x": lists}), tmp_path / "f", 20_000)
    device = pinframe.Device(device_budget=8 << 20)
    loader = DataLoader(tmp_path / "f", 512, True, device=device, decoder=decoder)
    assert sum(int(batch["id"].to_numpy().sum()) for batch in loader) == rows * (rows - 1) // 2


@pytest.mark.parametrize("kind", ["dictionaries", "sorted lists"])
def test_the_window_counts_what_the_headers_do_not_tell(tmp_path, kind):
    for number in range(12):
        if kind == "dictionaries":
            column = pa.array([f"{number}-{it:060}" for it in range(10_000)]).dictionary_encode()
        else:
            offsets = np.cumsum(np.arange(10_001) // 200)
            column = pa.ListArray.from_arrays(offsets, np.zeros(offsets[-1], "int32"))
        pq.write_table(pa.table({"x": column}), tmp_path / f"{number:02}")
    loader = DataLoader(tmp_path, 100, True, window_bytes=1_000_000)
    assert 8_000 < loader.state_dict()["window_rows"] < 16_000


def test_a_dictionary_that_all_rows_share_does_not_shrink_the_window(tmp_path):
    words = pa.array([f"{it:060}" for it in range(1000)] * 5).dictionary_encode()
    pq.write_table(pa.table({"x": words}), tmp_path / "f", 1000)
    assert DataLoader(tmp_path, 10, True, window_bytes=8000).state_dict()["window_rows"] == 2000


def test_null_lists_have_the_length_of_the_others_in_any_batch(tmp_path):
    pq.write_table(pa.table({"a": np.ones(3000)}), tmp_path / "0", 100)
    pq.write_table(
        pa.table({"a": np.ones(2001), "e": [[2.0, 3.0]] * 2000 + [None]}), tmp_path / "1"
    )
    for source in (tmp_path, pinframe.load(tmp_path)):
        loader = DataLoader(source, 100, tensors={"id": ["a", "e"]}, fill=0, window_bytes=WINDOW)
        assert ids_of(loader) == [[1, 0, 0]] * 3000 + [[1, 2, 3]] * 2000 + [[1, 0, 0]]


def test_only_the_lists_that_pass_a_filter_must_be_equally_long(tmp_path):
    pq.write_table(pa.table({"id": [[1]] * 9 + [[1, 2]] * 9, "n": range(18)}), tmp_path / "f")
    for source in (tmp_path, pinframe.load(tmp_path)):
        assert ids_of(shuffled(source, filter=col("n") >= 9)) == [[1, 2]] * 9


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="it needs the count of bytes read")
def test_a_shuffle_reads_each_compressed_chunk_about_once(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (8000, 16, 16), dtype="uint8")
    with h5py.File(tmp_path / "f", "w") as file:
        file.create_dataset("x", data=images, chunks=(200, 8, 8), compression="gzip")
    loader = DataLoader(
        tmp_path / "f", 100, True, window_bytes=images.nbytes // 4, rows=range(7, 8000)
    )
    before = bytes_read()
    assert sum(map(len, loader)) == 7993
    assert bytes_read() - before < 1.5 * images.nbytes


def test_a_state_of_another_fold_is_refused(folder):
    one, other = (shuffled(folder, filter=col("id").is_in(range(it, ROWS, 6))) for it in (1, 2))
    with pytest.raises(pinframe.InputError, match="another filter"):
        one.load_state_dict(other.state_dict())


@pytest.mark.parametrize("condition", [None, col("id") > 550])
def test_an_error_counts_the_chosen_rows_before_the_filter(tmp_path, condition):
    ids = np.arange(1000)
    pq.write_table(pa.table({"id": ids, "x": pa.array(ids, mask=ids == 777)}), tmp_path / "f", 100)
    options = {"tensors": {"id": "x"}, "rows": slice(100, 900), "filter": condition}
    for source in (tmp_path, pinframe.load(tmp_path)):
        with pytest.raises(pinframe.InputError, match="row 677 "):
            steps_of(shuffled(source, window_bytes=2000, **options))


def test_specs_reach_other_processes(folder):
    tensors = {
        "x": TensorSpec.matrix(["id", "half"], dtype="float32", scale=[1, 2]),
        "word": TensorSpec.codes("word", ["word 1 of some length"], unknown=5),
        "padded": TensorSpec.pad("tokens", 2, value=9),
        "offsets": TensorSpec.offsets("tokens", include_end=True),
    }
    batch = next(iter(DataLoader(folder, 2, tensors=pickle.loads(pickle.dumps(tensors)))))
    values = [tensor.to_numpy().tolist() for tensor in batch.values()]
    assert values == [[[0, 0], [1, 1]], [5, 0], [[9, 9], [1, 9]], [0, 0, 1]]
