"""One table gives the same prompts from every format, or a message that names the column."""

import csv
import json
from decimal import Decimal

import pyarrow
import pytest
from pyarrow import feather, ipc, parquet

from tests.batch.support import write_jsonl
from unmask import ParameterError
from unmask.batch.input.columns import Columns, LegacyColumns
from unmask.batch.input.data_set import DataSet
from unmask.batch.input.listing import find_shards
from unmask.batch.options import InputOptions

ROWS = [
    {"Review Text": "Tom's <b>", "words": ["moon", "sky"], "flag": False, "count": 0, "price": 1.5, "meta": {"a": 1}},
    {"Review Text": "42", "words": ["é"], "flag": True, "count": 10, "price": 0.25, "meta": {"b": "x"}},
]
FORMATS = ["in.jsonl", "in.csv", "semicolons.csv", "in.tsv", "in.parquet", "in.feather", "in.arrow"]


def write(path, rows):
    if path.suffix == ".jsonl":
        return write_jsonl(path, rows)
    if path.suffix in (".csv", ".tsv"):
        with path.open("w", newline="") as file:
            writer = csv.writer(file, delimiter={"in.tsv": "\t", "semicolons.csv": ";"}.get(path.name, ","))
            writer.writerow(rows[0])
            for row in rows:
                writer.writerow(
                    json.dumps(v, separators=",:") if isinstance(v, list | dict) else v for v in row.values()
                )
        return path
    table = rows if isinstance(rows, pyarrow.Table) else pyarrow.Table.from_pylist(rows)
    if path.suffix == ".arrow":
        with ipc.new_stream(path, table.schema) as stream:
            stream.write_table(table)
    else:
        (parquet.write_table if path.suffix == ".parquet" else feather.write_feather)(table, path)
    return path


def records(path, columns):
    with find_shards(InputOptions(input=[str(path)]), legacy=columns.legacy) as shards:
        return list(DataSet(shards, columns).missing(lambda row: False))


def prompts(path, template=None, kind=Columns):
    columns = kind(template=template)
    found = sorted(records(path, columns), key=lambda record: record.number)
    return [columns.prompt_of(record.fields)[0] for record in found]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ words[0] }} {% for w in words %}<{{ w }}>{% endfor %}", ["moon <moon><sky>", "é <é>"]),
        ("{{ words | join('+') }} {{ words | fromjson | length }}", ["moon+sky 2", "é 1"]),
        ("{% if flag %}yes{% else %}no{% endif %}{% if count %}!{% endif %}", ["no", "yes!"]),
        ("{{ count + 1 }} {{ price * 2 }} {{ count > 9 }}", ["1 3.0 False", "11 0.5 True"]),
        (
            "{{ words }} {{ 'x' ~ words[:1] }} {{ meta | upper }}",
            ['["moon", "sky"] x["moon"] {"A": 1}', '["é"] x["é"] {"B": "X"}'],
        ),
        ("{{ [meta] | join }} {{ words | map('upper') }}", ['{"a": 1} ["MOON", "SKY"]', '{"b": "x"} ["É"]']),
        ("{{ row['Review Text'] + '<' + row['Review Text'] | tojson }}", ["Tom's <b><\"Tom's <b>\"", '42<"42"']),
        ("{{ row | tojson }}", [json.dumps(row, ensure_ascii=False) for row in ROWS]),
    ],
)
def test_every_format_gives_the_same_prompts(tmp_path, name, template, expected):
    assert prompts(write(tmp_path / name, ROWS), template) == expected


def test_a_csvs_codes_and_numbers_print_as_they_were_written(tmp_path):
    (path := tmp_path / "in.csv").write_text("zip,price,big\n007,1.50,12345678901234567890\n12,3,1\n")
    assert prompts(path, "{{ zip }} {{ price }} {{ big }}") == ["007 1.50 12345678901234567890", "12 3 1"]


@pytest.mark.parametrize(
    "template",
    ["{{ words[0] }}", "{{ words | join }}", "{{ words | length }}", "{% for w in words %}{{ w }}{% endfor %}"],
)
@pytest.mark.parametrize(("name", "cell"), [("in.csv", "['moon' 'sky']"), ("in.parquet", '["moon", "sky"]')])
def test_text_that_only_looks_like_a_list_is_not_taken_letter_by_letter(tmp_path, template, name, cell):
    path = write(tmp_path / name, [{"words": cell}])
    with pytest.raises(ParameterError, match="the column 'words' holds text"):
        prompts(path, template)
    assert prompts(path, "{{ words | trim }} {{ words[:2] }}") == [f"{cell} {cell[:2]}"]


def test_a_csvs_titles_may_differ_in_case_and_its_nan_is_an_empty_cell(tmp_path):
    (path := tmp_path / "in.csv").write_text("ID;REVIEW TEXT;price\n7;a;1.5\n8;b;NaN\n")
    template = "{{ row['ID'] }}{{ row['Review Text'] }}{% if price %}{{ price * 2 }}{% endif %}"
    assert prompts(path, template) == ["7a3.0", "8b"]


def test_with_a_template_a_csvs_titles_and_cells_mean_nothing_by_their_names(tmp_path):
    (path := tmp_path / "in.csv").write_text("Prompt;messages;Max Tokens\na;null;x\n")
    assert prompts(path, "{{ row }}") == ['{"Prompt": "a", "messages": "null", "Max Tokens": "x"}']


def test_fromjson_reads_json_text(tmp_path):
    assert prompts(write(tmp_path / "in.parquet", [{"a": '{"b": [7]}'}]), "{{ (a | fromjson).b[0] }}") == ["7"]
    with pytest.raises(ParameterError, match="a is not valid JSON"):
        prompts(write(tmp_path / "in.parquet", [{"a": "{b}"}]), "{{ a | fromjson }}")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ a | join }}", "a null"),
        ("{{ 'x' ~ a[1] }}", "a null"),
        ("{{ b * 2 }}", "multiplies '1,5'"),
        ("{{ b + 1 }}", "columns hold text: 'b'"),
        ("{{ row['c'] }}", "it has no attribute 'c'"),
        ("{% for x in a %}" * 25 + "{% endfor %}" * 25, "too deeply"),
        ("{{ " + "(" * 2000 + "a" + ")" * 2000 + " }}", "too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_template_that_would_give_a_wrong_prompt_is_refused(tmp_path, template, cause):
    with pytest.raises(ParameterError, match=cause):
        prompts(write(tmp_path / "in.jsonl", [{"a": ["x", None], "b": "1,5"}]), template)


def test_arrows_own_types_print_as_plain_values(tmp_path):
    columns = {
        "single": pyarrow.array([[0.1]], pyarrow.large_list(pyarrow.float32())),
        "label": pyarrow.array(["é"]).dictionary_encode(),
        "raw": ["é".encode()],
        "price": [[Decimal("0.70")]],
        "map": pyarrow.array(
            [{"k": {"a": 1}}], pyarrow.map_(pyarrow.string(), pyarrow.struct({"a": "int8", "b": "int8"}))
        ),
    }
    path = write(tmp_path / "in.parquet", pyarrow.table(columns))
    assert prompts(path, "{{ single }} {{ label }} {{ raw }} {{ price }} {{ map }}") == [
        '[0.1] é é [0.7] {"k": {"a": 1}}'
    ]


@pytest.mark.parametrize("name", ["in.parquet", "in.arrow"])
def test_lists_of_json_are_read_with_their_nulls(tmp_path, name):
    def list_of_json(items):
        return pyarrow.ListArray.from_arrays([0, len(items)], pyarrow.array(map(json.dumps, items), pyarrow.json_()))

    chat = [{"role": "user", "content": "a", "name": "b"}, {"role": "user", "content": "c"}]
    tools = [{"function": {"name": "f", "parameters": {"properties": {"x": {"const": None}}}}}]
    table = pyarrow.table({"messages": list_of_json(chat), "tools": list_of_json(tools)})
    (record,) = records(write(tmp_path / name, table), Columns())
    assert record.fields == {"messages": chat, "tools": tools}


def test_schemas_in_a_struct_are_refused_only_if_their_order_may_be_lost(tmp_path):
    def table(*orders):
        schemas = [{"json": {"properties": {name: {"type": "string"} for name in order}}} for order in orders]
        return write(tmp_path / "in.parquet", [{"prompt": "a", "structured_outputs": schema} for schema in schemas])

    with pytest.raises(ParameterError, match=r"'structured_outputs' .* as JSON text"):
        records(table(["verdict"], ["reason", "verdict"]), Columns())
    orders = [["b", "a"], ["b", "a"], ["d", "c"]]
    found = records(table(*orders), Columns())
    assert [list(record.fields["structured_outputs"]["json"]["properties"]) for record in found] == orders


@pytest.mark.parametrize("name", FORMATS)
def test_with_a_template_only_the_named_columns_are_settings(tmp_path, name):
    path = write(tmp_path / name, [{"city": "Oslo", "temperature": 31, "n": 2}])

    def settings(**flags):
        columns = Columns(template="{{ city }}", **flags)
        return columns.settings_of(records(path, columns)[0].fields)

    assert settings() == {}
    assert settings(param_columns=["n"]) == {"n": 2}
    assert settings(row_params=True) == {"temperature": 31, "n": 2}
    for named, cause in (("seed", "the columns are 'city'"), ("city", "a setting's name")):
        with pytest.raises(ParameterError, match=cause):
            settings(param_columns=[named])


def test_an_older_job_makes_the_prompts_that_its_release_made(tmp_path):
    template = "{{ words[0] }} {% if flag %}yes{% endif %} {{ row['Review Text'] | tojson }} {{ meta }}"
    first = ' "Tom\\u0027s \\u003cb\\u003e" '
    assert prompts(write(tmp_path / "in.csv", ROWS), template, LegacyColumns)[0] == f'[ yes{first}{{"a":1}}'
    expected = f"moon {first}{{'a': 1, 'b': None}}"
    assert prompts(write(tmp_path / "in.parquet", ROWS), template, LegacyColumns)[0] == expected
