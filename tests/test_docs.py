"""The manual agrees with the code."""

import json
import re
import shlex

import pyarrow
from pyarrow import parquet

from scripts.options_tables import PAGE, with_tables
from unmask.cli.main import run


def test_the_option_tables_are_up_to_date():
    assert with_tables(PAGE.read_text()) == PAGE.read_text(), "run python -m scripts.options_tables"


def test_links_between_pages_lead_somewhere(pytestconfig):
    pages = [pytestconfig.rootpath / "README.md", *PAGE.parent.glob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert len(links) > 10
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_readmes_first_command_and_python_example_print_what_it_says(pytestconfig, capsys):
    readme = (pytestconfig.rootpath / "README.md").read_text()
    command, printed = re.search(r"&& unmask (generate .*)\n```\n\n```text\n([^`]*)```", readme).groups()
    assert run(shlex.split(command)) == 0
    assert capsys.readouterr().out == printed

    example = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    exec(example, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*  # (.*)", example)


def test_the_readmes_batch_example_answers_its_data_set_in_its_schema(pytestconfig, tmp_path, monkeypatch):
    command = re.search(r"```sh\nunmask (batch [^`]*)```", (pytestconfig.rootpath / "README.md").read_text())[1]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reviews").mkdir()
    for name in "ab":
        parquet.write_table(pyarrow.table({"review": [name]}), f"reviews/{name}.parquet")
    assert run([*shlex.split(command.replace("\\\n", "")), "--model", "demo"]) == 0
    texts = parquet.read_table("rated.parquet")["text"].to_pylist()
    assert [json.loads(text) in ({"tone": "good"}, {"tone": "bad"}) for text in texts] == [True, True]
