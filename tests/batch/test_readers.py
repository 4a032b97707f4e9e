import csv
import gzip
import io
import json
from decimal import Decimal

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from unmask import ParameterError
from unmask.batch.input import files
from unmask.batch.input.columns import Columns
from unmask.batch.input.listing import find_shards
from unmask.batch.input.readers import read_records
from unmask.batch.input.survey import Survey
from unmask.batch.options import InputOptions

settings_of = Columns().settings_of
CSV = 'id,prompt,max_tokens\na,"café, ""please""",8\nb,"two\n\nlines",12\n'
JSONL = '{"id": "a", "prompt": "café, \\"please\\"", "max_tokens": 8}\n' + json.dumps(
    {"id": "b", "prompt": "two\n\nlines", "max_tokens": 12}
)
ROWS = [
    {"id": "a", "prompt": 'café, "please"', "max_tokens": 8},
    {"id": "b", "prompt": "two\n\nlines", "max_tokens": 12},
]
SAVED = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: f"\n \n{text}\n\n\t\n",
    "no last newline": lambda text: text.rstrip("\n"),
}


def surveyed(path, **options):
    """The file's records, and the notes for the user."""
    with find_shards(InputOptions(input=[str(path)], **options)) as found:
        notes = Survey(found, Columns()).notes
        return list(read_records(found, Columns())), notes


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return surveyed(tmp_path / name, **options)[0]

    return read


def meaning(records):
    assert [record.number for record in records] == list(range(1, len(records) + 1))
    return [record.fault or record.fields | settings_of(record.fields) for record in records]


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_files_as_people_save_them_read_as_clean_ones(read, save):
    assert meaning(read("in.csv", save(CSV))) == ROWS
    assert meaning(read("in.jsonl", save(JSONL))) == ROWS
    assert meaning(read("in.csv.gz", gzip.compress(save(CSV).encode()))) == ROWS
    assert meaning(read("in.jsonl.zst", pyarrow.compress(save(JSONL).encode(), "zstd", asbytes=True))) == ROWS
    lines = read("in.TXT", save('  a, "b" \t\nc\u2028d\n'))
    assert meaning(lines) == [{"prompt": '  a, "b"'}, {"prompt": "c\u2028d"}]


@pytest.mark.parametrize(
    "text",
    [
        'sep=;\nid;prompt;max_tokens\na;"café, ""please""";8\n;;\nb;"two\n\nlines";12\n',
        'id\tprompt\tmax_tokens\na\tcafé, "please"\t8.0\nb\t"two\n\nlines"\t012\n',
        'id, "prompt", max_tokens\na, "café, ""please""", 8\nb, "two\n\nlines", 12\n',
        ',,,\nID,Prompt ,Max Tokens,\na,"café, ""please""",8,\nb,"two\n\nlines",12,\n',
        CSV.replace("\nb,", "\n\ufeffid,prompt,max_tokens\nb,"),
    ],
    ids=["semicolons", "tabs", "spaces after commas", "spreadsheet", "two files joined"],
)
def test_other_kinds_of_table_read_the_same(read, text):
    assert meaning(read("in.csv", text)) == ROWS


def test_numbers_as_text_and_joined_files_of_json_lines_read_the_same(read):
    assert meaning(read("in.jsonl", JSONL.replace("8}\n", '"8"}\n\ufeff'))) == ROWS


def test_cells_get_the_types_of_their_settings_and_all_else_stays_text(read):
    text = 'id,prompt,stop,ignore_eos,top_p,commit,zip\n007,12,1,TRUE,.5,apd,01\n,[1],"[""a"", ""b""]",,,,\n'
    first, second = (record.fields for record in read("in.csv", text))
    assert list(first.values()) == ["007", "12", "1", True, 0.5, "apd", "01"]
    assert (second["prompt"], settings_of(second)) == ("[1]", {"stop": ["a", "b"]})
    (chat,) = read("in.csv", 'messages\n"[{""role"": ""user"", ""content"": ""hi""}]"')
    assert chat.fields == {"messages": [{"role": "user", "content": "hi"}]}


def test_a_decimal_comma_is_read_and_a_mark_that_may_group_thousands_is_not_guessed(read):
    records = read("in.csv", "prompt;max_tokens;temperature\na;8;0,7\nb;8;0,125\nc;1.000;1,200\nd;1,000;1.200\n")
    read_as = [tuple(settings_of(record.fields).values()) for record in records]
    assert read_as == [(8, 0.7), (8, 0.125), ("1.000", "1,200"), ("1,000", 1.2)]


def test_unreadable_rows_are_counted_before_any_work(tmp_path):
    (path := tmp_path / "in.txt").write_bytes("tea\n\ncafé\nthé\n".encode("cp1252"))
    (note,) = surveyed(path)[1]
    assert note.startswith("rows that cannot be read: 2. On line 3, the line is not UTF-8")


def test_a_parquet_value_that_python_cannot_hold_is_refused(tmp_path):
    columns = {"prompt": ["a"], "until": pyarrow.array([2**31 - 1], pyarrow.date32())}
    parquet.write_table(pyarrow.table(columns), path := tmp_path / "in.parquet")
    with pytest.raises(ParameterError, match="a value that cannot be read"):
        surveyed(path)


@settings(max_examples=40, deadline=None)
@given(st.lists(st.text(',;"\n\t |aé\u2028\\').filter(str.strip), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_what_a_csv_writer_writes_reads_back(tmp_path_factory, prompts, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("id", "prompt"), *enumerate(prompts)])
    (path := tmp_path_factory.getbasetemp() / "written.csv").write_bytes(text.getvalue().encode())
    assert [record.fields["prompt"] for record in surveyed(path, quoting=True)[0]] == prompts


def test_parquet_is_read_across_row_groups(tmp_path):
    rows = [{"id": n, "prompt": f"p{n}", "max_tokens": n % 2 or None} for n in range(700)]
    parquet.write_table(pyarrow.Table.from_pylist(rows), path := tmp_path / "in.parquet", row_group_size=300)
    assert [(record.line, record.fields) for record in surveyed(path)[0]] == list(enumerate(rows, 1))


@pytest.mark.parametrize(
    ("name", "broken", "cause"),
    [
        ("in.jsonl", b'{"prompt": "caf\xe9"}', "not UTF-8"),
        ("in.jsonl", b'{"prompt": "a", "prompt": "b"}', "the key 'prompt' twice"),
        ("in.jsonl", b'{"prompt": ' + b"[" * 70 + b"]" * 70 + b"}", "nests deeper"),
        ("in.jsonl", b'{"prompt": ' + b"[" * 9000, "nests deeper"),
        ("in.jsonl", b'{"id": ' + b"9" * 5000 + b"}", "not valid JSON"),
        ("in.jsonl", b'{"prompt": "' + b"a" * 25000 + b'"}', "longer than 10,000"),
        ("in.txt", b"a" * 10001, "longer than 10,000"),
        ("in.txt", b"caf\xe9", "not UTF-8"),
        ("in.csv", b"2,well, no quotes", "3 cells and the header has 2"),
        ("in.csv", b"2", "1 cells and the header has 2"),
        ("in.csv", b'2,"Hi" she said', "quotes do not pair up"),
        ("in.csv", b'2,"one\ncaf\xe9"', "not UTF-8"),
        ("in.csv", b'2,"' + b"a" * 25000 + b'"', "longer than 10,000"),
        ("in.csv", b'2,"' + b"a" * 25000 + b'\n3,inside"', "longer than 10,000"),
        ("in.csv", b'2,"one\n' + b"a" * 25000 + b'"', "longer than 10,000"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_broken_row_has_a_fault_and_its_neighbours_are_read(read, monkeypatch, name, broken, cause):
    monkeypatch.setattr(files, "MAX_LINE", 10_000)
    head, good = {"in.jsonl": (b"", b'{"prompt": "a"}'), "in.txt": (b"", b"a"), "in.csv": (b"id,prompt", b"1,a")}[name]
    before, middle, after = read(name, b"\n".join([head, good, broken, good]))
    assert cause in middle.fault and middle.line == 3
    assert before.fields["prompt"] == after.fields["prompt"] == "a"
    assert after.line == 4 + broken.count(b"\n")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.jsonl", "\n", "it has no rows"),
        ("in.csv", "prompt\n", "it has no rows"),
        ("in.xlsx", "a", "--input-format"),
        ("in.txt", "一上\n".encode("utf-16"), "UTF-16"),
        ("in.csv", CSV.encode("utf-16-le"), "UTF-16"),
        ("in.jsonl", gzip.compress(JSONL.encode(), mtime=0), "compressed"),
        ("in.json", json.dumps(ROWS), "one JSON document"),
        ("in.json", json.dumps(ROWS, indent=2), "one JSON document"),
        ("in.jsonl", CSV, "no row can be read as jsonl"),
        ("in.jsonl", '{"question": "a"}', "the columns are 'question'"),
        ("in.csv", "My prompts,,\n" + CSV, "it is 'My prompts,,'"),
        ("in.csv", "prompt,prompt\na,b", "two columns named 'prompt'"),
        ("in.csv", 'id,prompt\n1,a\n2,"open\n3,c\n', "starts on line 3"),
        ("in.csv", 'id,prompt\n1,"open\n2,"b"\n', "starts on line 2"),
        ("in.json", '[ {"prompt": "a"},\n{"prompt": "b"} ]', "one JSON document"),
        ("in.json", '{"id":{"0":"a","1":"b"},"prompt":{"0":"c","1":"d"}}', "lines=True"),
        ("in.txt", "id\tprompt\n1\ta\n", "--input-format csv"),
        ("in.tsv", 'prompt\n"To be or not\nupper moon\nthe screen is 27"\nupper sky\n', "--no-quoting"),
        ("in.tsv", 'id\tprompt\n1\t"Whole quote"\n', "on line 2, the quotes of"),
        ("in.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "in.jsonl.gz: the archive is cut short"),
        ("in.jsonl.zst", b"", "cut short"),
        ("in.parquet", CSV, "is not Parquet"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_file_that_cannot_be_read_safely_is_refused_with_the_cause(read, name, content, cause):
    with pytest.raises(ParameterError, match=cause):
        read(name, content)


def prompts(records):
    return [record.fault or record.fields["prompt"] for record in records]


def test_the_quotes_of_a_tsv_are_what_the_option_says(read):
    texts = ['"To be or not', "upper moon", 'the screen is 27"', '"Whole quote"']
    content = "\n".join(["prompt", *texts])
    assert prompts(read("in.tsv", content, quoting=False)) == texts
    assert prompts(read("in.tsv", content, quoting=True)) == [
        "To be or not\nupper moon\nthe screen is 27",
        "Whole quote",
    ]
    assert prompts(read("excel.tsv", 'prompt\n"say ""hi"""\n')) == ['say "hi"']
    with pytest.raises(ParameterError, match=r"on line 2, the quotes of .* give --quoting"):
        read("excel.tsv", 'prompt\n"a, b"\n')


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ('prompt\nHello, world\n"a, b"\nsay, "x", y\n', {}, ["Hello, world", "a, b", 'say, "x", y']),
        ('id,prompt,"notes, misc"\n1,  a,b\n', {}, ["  a"]),
        ('"two\nlines",prompt\n1,a\n', {}, ["a"]),
        ("id^prompt\n1^a,b\n", {"delimiter": "^"}, ["a,b"]),
        ('prompt\n"[{""role"": ""user"", ""content"": ""a""}]"\n', {}, [[{"role": "user", "content": "a"}]]),
        ('prompt\n"[{""role"": 1}] is JSON"\n', {}, ['[{"role": 1}] is JSON']),
    ],
)
def test_a_csvs_prompts_arrive_whole(read, content, options, expected):
    assert prompts(read("in.csv", content, **options)) == expected


def test_a_list_of_stops_is_a_list_however_it_is_written_and_one_that_is_unclear_is_refused(read):
    lists = {"['O']": ["O"], '[ "O" ]': ["O"], "[]": [], """['a', "'"]""": ["a", "'"], "[END]": "[END]", "[": "["}
    csv.writer(text := io.StringIO()).writerows([("prompt", "stop"), *(("a", cell) for cell in (*lists, "['a' 'b']"))])
    *records, numpys = read("in.csv", text.getvalue())
    assert [record.fields["stop"] for record in records] == list(lists.values())
    assert "is not JSON" in numpys.fault


def test_a_conversation_as_pandas_writes_it_is_said_not_to_be_json(read):
    cell = """"[{'role': 'user', 'content': 'a'}]"\n"""
    assert "prompt is not JSON" in read("in.csv", f"prompt\na\n{cell}")[1].fault
    with pytest.raises(ParameterError, match="messages is not JSON"):
        Columns().prompt_of(read("in.csv", f"messages\n{cell}")[0].fields)


def test_a_parquet_decimal_is_a_number(tmp_path):
    columns = {"prompt": ["a"], "temperature": [Decimal("0.70")], "max_tokens": [Decimal("8.0")]}
    parquet.write_table(pyarrow.table(columns), path := tmp_path / "in.parquet")
    assert repr(settings_of(surveyed(path)[0][0].fields)) == "{'temperature': 0.7, 'max_tokens': 8}"


def test_a_broken_csv_row_keeps_an_id_that_can_be_read(read):
    assert [record.id for record in read("in.csv", 'id,prompt\na,x\nb,x,y\nc,"x" y\n')] == ["a", "b", "c"]
    assert [record.id for record in read("in.csv", "prompt,id\nx,a\nx,y,b\n")] == ["a", 2]
