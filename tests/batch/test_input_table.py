"""Which files make the input, and the one Arrow table that they give."""

import bz2
import io
import tracemalloc
from datetime import datetime
from decimal import Decimal
from types import SimpleNamespace

import pyarrow
import pytest
from pyarrow import parquet

from tests.batch.support import write_jsonl
from tests.batch.test_same_prompts import FORMATS, prompts, write
from unmask import ParameterError
from unmask.batch.input.columns import Columns, LegacyColumns
from unmask.batch.input.data_set import DataSet
from unmask.batch.input.listing import find_shards
from unmask.batch.options import InputOptions


def data_set(path):
    with find_shards(InputOptions(input=[str(path)])) as shards:
        return DataSet(shards, Columns())


def table_of(path):
    """The input's table, after a trip through Parquet."""
    parquet.write_table(pyarrow.concat_tables(data_set(path).tables()), stored := io.BytesIO())
    return parquet.read_table(stored)


def put(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write(path, rows)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_typed_table(tmp_path, name):
    rows = [
        {"id": 2**60 + 1, "prompt": "12", "zip": "007", "price": 1.5, "ok": True, "tags": ["a"], "meta": {"n": 1}},
        {"id": 2, "prompt": "13", "zip": "12", "price": 2, "ok": None, "tags": [], "meta": {"n": 2}},
    ]
    assert table_of(write(tmp_path / name, rows)).equals(pyarrow.Table.from_pylist(rows))


@pytest.mark.parametrize("ending", [".jsonl", ".parquet"])
def test_shards_that_differ_harmlessly_make_one_table(tmp_path, ending):
    write(tmp_path / f"a{ending}", [{"prompt": "a", "x": 1, "meta": {"a": 1}, "mixed": [1], "code": 7, "late": None}])
    write(
        tmp_path / f"b{ending}",
        [{"x": 0.5, "prompt": "b", "meta": {"b": "c"}, "mixed": "t", "code": "x", "late": [1], "new": 3}],
    )
    assert table_of(tmp_path).to_pydict() == {
        "prompt": ["a", "b"],
        "x": [1.0, 0.5],
        "meta": [{"a": 1, "b": None}, {"a": None, "b": "c"}],
        "mixed": ["[1]", "t"],
        "code": ["7", "x"],
        "late": [None, [1]],
        "new": [None, 3],
    }


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([2**60 + 1], [1.5], str(2**60 + 1)),
        ([2**60], [1.5], 2.0**60),
        ([{"n": 2**60 + 1}], [{"n": 1.5}], f'{{"n": {2**60 + 1}}}'),
        (pyarrow.array([2**63 + 1], "uint64"), [-1], str(2**63 + 1)),
        ([Decimal("0.12345678901234567890123")], [1.5], "0.12345678901234567890123"),
        ([datetime(9999, 1, 1)], pyarrow.array([1], "timestamp[ns]"), "9999-01-01 00:00:00.000000"),
    ],
)
def test_shards_get_a_common_type_only_if_it_holds_every_value(tmp_path, first, second, expected):
    for name, column in (("a", first), ("b", second)):
        write(tmp_path / f"{name}.parquet", pyarrow.table({"prompt": [name], "x": column}))
    assert table_of(tmp_path)["x"][0].as_py() == expected


def test_a_long_integer_among_a_text_files_floats_is_not_rounded(tmp_path, caplog):
    path = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "a", "x": x, "y": [x]} for x in (2**60 + 1, 0.5)])
    table = table_of(path).to_pydict()
    assert (table["x"], table["y"]) == ([str(2**60 + 1), "0.5"], [f"[{2**60 + 1}]", "[0.5]"])
    assert "The column 'x' is text" in caplog.text


def test_json_that_arrow_cannot_hold_becomes_text_and_a_broken_row_is_null(tmp_path):
    path = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "a", "empty": {}, "huge": 2**70, "odd": ["\ud800", True]}, 5])
    assert table_of(path).to_pydict() == {
        "prompt": ["a", None],
        "empty": ["{}", None],
        "huge": [str(2**70), None],
        "odd": [["\\ud800", "true"], None],
    }


def test_a_tables_own_types_are_kept(tmp_path):
    at, label = pyarrow.array([10**18 + 1], pyarrow.timestamp("ns", "UTC")), pyarrow.array(["x"]).dictionary_encode()
    table = pyarrow.table({"id": pyarrow.array([1], "int16"), "prompt": ["a"], "at": at, "label": label})
    assert table_of(write(tmp_path / "in.parquet", table)).equals(table)


@pytest.mark.parametrize("pattern", ["", "**/*.parquet"])
def test_partition_folders_below_the_input_are_columns(tmp_path, pattern):
    table = pyarrow.table({"prompt": ["a", "b", "c"], "lang": ["en", "pt/BR", None], "year": [2024, 2025, 2025]})
    parquet.write_to_dataset(table, folder := tmp_path / "seed=3", partition_cols=["year", "lang"])
    assert table_of(folder / pattern).sort_by("prompt").select(table.column_names).equals(table)
    assert table_of(folder / pattern).num_columns == 3
    assert sorted(prompts(folder / pattern, "{{ lang | default('-') }} {{ year + 1 }}")) == [
        "- 2026",
        "en 2025",
        "pt/BR 2026",
    ]
    before = data_set(folder).digests
    (folder / "year=2024").rename(folder / "year=2023")
    assert set(data_set(folder).digests).isdisjoint(before)


@pytest.mark.parametrize("pattern", ["", "**/*.jsonl*", "*"])
def test_a_folder_and_a_glob_read_archives_and_skip_unfinished_files(tmp_path, pattern):
    put(tmp_path / "a.jsonl", [{"prompt": "a"}])
    (tmp_path / "b.jsonl.bz2").write_bytes(bz2.compress(b'{"prompt": "b"}\n') + bz2.compress(b'{"prompt": "c"}\n'))
    put(tmp_path / "_temporary" / "0" / "d.jsonl", [{"prompt": "d"}])
    assert prompts(tmp_path / pattern) == ["a", "b", "c"]
    assert prompts(tmp_path / pattern, kind=LegacyColumns) == (["d", "a"] if pattern else ["a"])


def test_a_folder_that_datasets_saved_is_read(tmp_path):
    write(tmp_path / "data-00000-of-00001.arrow", [{"prompt": str(n)} for n in range(600)])
    for name in ("state.json", "dataset_info.json"):
        (tmp_path / name).write_text("{\n}")
    assert prompts(tmp_path) == [str(n) for n in range(600)]


def test_a_files_name_reaches_no_message_with_its_control_characters(tmp_path):
    put(tmp_path / "a.jsonl", [{"prompt": "a"}])
    put(tmp_path / "b\x1b[2J\n.jsonl", [{"prompt": "a"}, 5])
    (tmp_path / "c\x1b.md").touch()
    notes = " ".join(data_set(tmp_path).notes)
    assert notes.isprintable() and "b\\x1b[2J\\n.jsonl" in notes and "c\\x1b.md" in notes


def test_the_first_pass_keeps_no_rows(tmp_path):
    for n in range(40):
        write_jsonl(tmp_path / f"{n}.jsonl", [{"id": 1, "prompt": "a" * 200_000}])
    tracemalloc.start()
    try:
        assert data_set(tmp_path).repeats == 39
        assert tracemalloc.get_traced_memory()[1] < 20 * 200_000
    finally:
        tracemalloc.stop()


def test_a_copy_of_standard_input_that_finds_no_room_says_what_to_do(monkeypatch):
    def full(source, target):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=io.BytesIO()))
    monkeypatch.setattr("shutil.copyfileobj", full)
    with pytest.raises(ParameterError, match=r"standard input: it cannot be copied to .*No space.*TMPDIR"):
        data_set("-")
