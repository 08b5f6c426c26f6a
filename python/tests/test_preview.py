"""What a notebook shows of tables and columns, and what that downloads."""

import datetime
import decimal
import html.parser
import unicodedata

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from test_arrow import every_type

import pinframe


def cells(data):
    """Return the rows of the HTML form, and check that it has no markup but its own."""
    rows, tags = [], set()

    class Parser(html.parser.HTMLParser):
        is_in_cell = False

        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            self.is_in_cell = tag in ("th", "td")
            if tag == "tr":
                rows.append([])
            elif self.is_in_cell:
                rows[-1].append("")

        def handle_endtag(self, tag):
            self.is_in_cell = False

        def handle_data(self, text):
            if self.is_in_cell:
                rows[-1][-1] += text

    Parser().feed(data._repr_html_())
    assert tags <= {"div", "small", "table", "thead", "tbody", "tr", "th", "td"}
    return rows


def shown(values):
    return [cell for (cell,) in cells(pinframe.upload(values))[2:]]


def test_the_text_has_the_shape_the_types_and_both_ends(device):
    table = pinframe.from_columns({"n": range(1000), "city": ["Oslo", "東京"] * 499 + [None, ""]})
    lines = repr(table).splitlines()
    assert lines[0] == f"pinframe.Table: 1,000 rows, 2 columns, 17.1 kB on {device.info.selector}"
    assert lines[1:6] == [
        "    n  city",
        "int64  Utf8",
        "─────  ──────",
        '    0  "Oslo"',
        '    1  "東京"',
    ]
    assert (len(lines), lines[9], lines[-2:]) == (15, "    …  …", ["  998  null", '  999  ""'])
    assert repr(table["n"][:1]).splitlines() == [
        f"pinframe.Column: 1 row, 1 column, 8 bytes on {device.info.selector}",
        *["    n", "int64", "─────", "    0"],
    ]


def test_wide_characters_line_up():
    table = pinframe.from_columns({"名前": ["東京" * 30, "e\u0301", "🙂", "x"], "n": [1, 2, 3, 4]})

    def width(line):
        wide = sum(unicodedata.east_asian_width(it) == "W" for it in line)
        return len(line) + wide - sum(map(bool, map(unicodedata.combining, line)))

    assert len(set(map(width, repr(table).splitlines()[1:]))) == 1


def test_middle_columns_and_missing_rows():
    table = pinframe.from_columns({f"c{at}": [at] for at in range(100)})
    assert " ".join(repr(table).splitlines()[1].split()) == "c0 c1 c2 c3 … c96 c97 c98 c99"
    assert cells(table)[2] == [*map(str, range(20)), "…", *map(str, range(80, 100))]
    assert cells(table[["c1"]][:0]) == [["c1"], ["int64"]]
    assert repr(table[[]]).startswith("pinframe.Table: 1 row, 0 columns")


TEXTS = ['"a"', "null", '"longer than twelve bytes"', '""', '"ü"']
LISTS = ["[1]", "null", "[]", "[2, null]", "[3]"]
EXPECTED = {
    "null": ["null"] * 5,
    "bool": ["true", "null", "false", "true", "true"],
    "decimal": ["1.00", "2.00", "3.00", "4.00", "5.00"],
    "fixed": ['b"ab"', "null", 'b"cd"', 'b"ef"', 'b"gh"'],
    "pairs": ["[1, 2]", "null", "[3, null]", "[4, 5]", "[6, 7]"],
    "struct": [
        '{a: 1, b: "x"}',
        "null",
        '{a: null, b: "y"}',
        "{a: null, b: null}",
        "{a: 2, b: null}",
    ],
    "map": ['{"k": 1}', "null", "{}", '{"a": 2, "b": 3}', "{}"],
    "runs": ['"x"', '"x"', "null", "null", "null"],
    "union": ["1", "null", "3", '""', '"ü"'],
    "float": ["1.0", "null", "3.0", "4.0", "5.0"],
    "duration[s]": ["1s", "null", "3s", "4s", "5s"],
    "date32[day]": ["1970-01-02", "null", "1970-01-04", "1970-01-05", "1970-01-06"],
    **dict.fromkeys(["dictionary", "string", "large_string", "string_view"], TEXTS),
    **{f"{kind}<item: int8>": LISTS for kind in ("list", "large_list", "list_view")},
}


@pytest.mark.parametrize("name", EXPECTED)
def test_each_layout_shows_its_values_also_in_a_slice(name):
    column = pinframe.upload(every_type())[name]
    assert (shown(column), shown(column[2:])) == (EXPECTED[name], EXPECTED[name][2:])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pa.array([0], pa.timestamp("s", "Asia/Tokyo")), "1970-01-01 09:00:00 +09:00"),
        (pa.array([1500], pa.timestamp("ms", "Nowhere/Land")), "1970-01-01 00:00:01.500 UTC"),
        (pa.array([1], pa.timestamp("us")), "1970-01-01 00:00:00.000001"),
        (pa.array([2**62], pa.timestamp("s", "UTC")), f"<out of range: {2**62}>"),
        (pa.array([-datetime.timedelta(1, 7201.5)]), "-1d 2h 1.5s"),
        (pa.array([decimal.Decimal(10**60)], pa.decimal256(70, 0)), str(10**60)),
        (pa.array([2**64 - 1], pa.uint64()), str(2**64 - 1)),
        (pa.array([float("nan")]), "NaN"),
        (pa.array([b'\xff\0"']), r'b"\xff\x00\""'),
        (pa.array([bytes(range(16))], pa.uuid()), "00010203-0405-0607-0809-0a0b0c0d0e0f"),
        (pl.Series([-(2**127)], dtype=pl.Int128), str(-(2**127))),
        (pl.Series([[2**100]], dtype=pl.List(pl.UInt128)), f"[{2**100}]"),
        (pl.Series(["b"], dtype=pl.Enum(["a", "b"])), '"b"'),
        (pa.array(["é" * 1000]), '"' + "é" * 34 + "…"),
        (pa.array([list(range(1000))]), "[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, …"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_value(values, expected):
    assert shown(values) == [expected]


def test_text_stays_text():
    markup, hidden = "<b x='1'>&amp;</b>", "\x1b[2J\n\u202e\u2066\x85\u2028"
    table = pinframe.from_columns(
        {markup: [markup], hidden: [hidden[:6]], "nested": [{"<i>\n": 'say "\\n"'}]}
    )
    names, types, values = cells(table)
    assert (names[0], values[0], "<i>" in types[2]) == (markup, f'"{markup}"', True)
    assert names[1].startswith(r"\u{1b}[2J\n\u{202e}\u{2066}\u{85}")
    assert values[1:] == [r'"\u{1b}[2J\n\u{202e}"', r'{<i>\n: "say \"\\n\""}']
    lines = repr(table).split("\n")
    assert (len(lines), all(line.isprintable() for line in lines)) == (5, True)


def long_texts(kind):
    return pa.array([str(row) * 1_000_000 for row in range(12)], kind)


def long_lists(kind):
    starts, items = np.arange(13, dtype="i4") * 200_000, np.arange(2_400_000)
    if kind is pa.ListViewArray:
        return kind.from_arrays(starts[:-1], np.diff(starts), items)
    if kind is pa.ListArray:
        return kind.from_arrays(starts, items)
    return kind.from_arrays(items, 200_000)


LARGE = {
    "strings": lambda: long_texts(pa.string()),
    "views": lambda: long_texts(pa.string_view()),
    "fixed bytes": lambda: pa.array([bytes(1 << 20)] * 12, pa.binary(1 << 20)),
    "lists": lambda: long_lists(pa.ListArray),
    "list views": lambda: long_lists(pa.ListViewArray),
    "fixed lists": lambda: long_lists(pa.FixedSizeListArray),
    "dictionary": lambda: pa.DictionaryArray.from_arrays(
        np.arange(0, 2_000_000, 1000), pa.array(np.arange(2_000_000)).cast(pa.string())
    ),
    "runs": lambda: pa.RunEndEncodedArray.from_arrays(np.arange(1, 10**6), np.arange(1, 10**6)),
    "columns": lambda: pa.table({str(at): np.arange(100) for at in range(3000)}),
    "batches": lambda: pa.chunked_array([np.arange(100)] * 3000),
}


@pytest.mark.parametrize("name", LARGE)
def test_only_what_is_shown_is_downloaded(name, device):
    data = pinframe.upload(LARGE[name](), merge=False)
    before = device.statistics().downloads
    text, after = repr(data), device.statistics().downloads
    assert (len(text.splitlines()), "?" in text) == (15, False)
    moved = [it.direct_bytes + it.staged_bytes + it.packed_bytes for it in (before, after)]
    assert 0 < moved[1] - moved[0] < 8000 < data.nbytes // 100


def test_a_forked_child_shows_the_shape_and_the_types(run_python):
    shown = run_python("""
        import os, sys, pinframe
        table = pinframe.from_columns({"x": [1.5]}, device=pinframe.Device())
        if not os.fork():
            print(table, "not shown" in table["x"]._repr_html_(), flush=True)
            os._exit(0)
        os.wait()
    """)
    assert all(it in shown for it in ("1 row", "float64", "values are not shown", "fork", "True"))


def test_no_other_library_is_needed(run_python):
    run_python("""
        import copy, pickle, sys
        sys.modules.update(dict.fromkeys(["numpy", "pandas", "polars", "pyarrow", "tqdm"]))
        import pinframe
        table = pinframe.load("datasets/flights.parquet", rows=slice(20))
        twice = pickle.loads(pickle.dumps(pinframe.concat([table, copy.deepcopy(table)])))
        assert repr(twice.tail(3)).splitlines()[1:] == repr(table.tail(3)).splitlines()[1:]
        assert '<td' in table._repr_html_() and list(table.schema) == table.column_names
    """)


@pytest.mark.parametrize("n", [0, 2, 7, 10**30, -2, -9])
def test_head_and_tail_count_as_in_pandas(n):
    table, rows = pinframe.from_columns({"x": range(7)}), list(range(7))
    assert table.head(n)["x"].to_numpy().tolist() == rows[:n]
    assert table["x"].tail(n).to_numpy().tolist() == (rows[-n:] if n else [])
    assert len(table.head()) == len(table.tail()) == 5


def test_a_schema_reads_as_a_dictionary_and_keeps_no_memory(eventually):
    device, source = pinframe.Device(), every_type()
    schema = pinframe.upload(source, device=device).schema
    eventually(lambda: device.statistics().device.used == 0)
    assert pa.schema(schema).equals(source.schema, check_metadata=True)
    assert (list(schema), schema["int64"], "half" in schema) == (source.column_names, "int64", True)

    table = pinframe.from_columns({"a": [1], "b": [0.5]})
    assert dict(table.schema) == {"a": "int64", "b": "float64"}
    assert repr(table.schema) == "pinframe.Schema({'a': 'int64', 'b': 'float64'})"
    assert table.schema == table[:0].schema != table[["b", "a"]].schema
    with pytest.raises(pinframe.NoSuchColumnError):
        table.schema["c"]
    with pytest.raises(pinframe.InputError, match="2 columns"):
        table[["a", "a"]].schema["a"]
