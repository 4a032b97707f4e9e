"""The manual agrees with the code."""

import json
import pkgutil
import re
import shlex

import pyarrow
import pytest
from pyarrow import parquet
from typer.main import get_command

from scripts.options_tables import DOCS, with_tables
from unmask.cli.main import build_app, run

README = DOCS.resolve().parent / "README.md"
PAGES = {page.resolve(): page.read_text() for page in (README, *DOCS.glob("*.md"))}


def anchors(text):
    """As GitHub makes them from the headings."""
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)}


def test_the_option_tables_are_up_to_date():
    generated = [text for text in PAGES.values() if re.search("<!-- (options|foreign)", text)]
    assert len(generated) == 2
    assert all(with_tables(text) == text for text in generated), "run python -m scripts.options_tables"


def test_every_name_that_the_manual_shows_imports():
    examples = [file.read_text() for file in (README.parent / "examples").glob("*.py")]
    text = "\n".join([*PAGES.values(), *examples])
    names = set(re.findall(r"`(unmask(?:\.\w+)+)`", text)) - {"unmask.format_version"}  # a key in Parquet files
    for module, imported in re.findall(r"^ *from (unmask[\w.]*) import (\([^)]*|.*)", text, re.M):
        names |= {f"{module}.{name}" for name in re.findall(r"\w+", imported.partition("#")[0])}
    assert len(names) > 20
    for name in names | {
        "unmask.EngineArgs",
        "unmask.TextPrompt",
        "unmask.TokensPrompt",
    }:  # vllm.md names them in a sentence
        assert pkgutil.resolve_name(name) is not None


def test_links_lead_to_a_file_and_to_its_heading():
    links = [(page, link) for page, text in PAGES.items() for link in re.findall(r"\]\((?!http)([^)]+)", text)]
    assert len(links) > 10
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = (page.parent / name).resolve() if name else page
        assert target.exists(), (page.name, link)
        assert not anchor or anchor in anchors(PAGES[target]), (page.name, link)


def test_every_flag_that_a_page_gives_a_command_is_that_commands():
    commands = get_command(build_app()).commands
    shown = re.findall(r"\bunmask ([a-z]+) (-.*?|demo .*?)(?:`|$)", "\n".join(PAGES.values()).replace("\\\n", ""), re.M)
    assert len(shown) > 20
    for name, arguments in shown:
        known = {flag for param in commands[name].params for flag in (*param.opts, *param.secondary_opts)}
        assert set(re.findall(r"--[a-z-]+", arguments)) - {"--help"} <= known, (name, arguments)


@pytest.mark.parametrize("name", ["README", "api", "decoding", "reasoning", "rl", "structured-output"])
def test_a_pages_first_python_example_prints_what_it_says(name, capsys):
    (text,) = (text for page, text in PAGES.items() if page.stem == name)
    example = re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]
    exec(example, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*  # (.*)", example) != []


def test_the_readmes_first_command_prints_what_it_says(capsys):
    command, printed = re.search(r"&& unmask (generate .*)\n```\n\n```text\n([^`]*)```", PAGES[README]).groups()
    assert run(shlex.split(command)) == 0
    assert capsys.readouterr().out == printed


def test_the_readmes_batch_example_answers_its_data_set_in_its_schema(tmp_path, monkeypatch):
    command = re.search(r"```sh\nunmask (batch [^`]*)```", PAGES[README])[1]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reviews").mkdir()
    for name in "ab":
        parquet.write_table(pyarrow.table({"review": [name]}), f"reviews/{name}.parquet")
    assert run([*shlex.split(command.replace("\\\n", "")), "--model", "demo"]) == 0
    texts = parquet.read_table("rated.parquet")["text"].to_pylist()
    assert [json.loads(text) in ({"tone": "good"}, {"tone": "bad"}) for text in texts] == [True, True]
