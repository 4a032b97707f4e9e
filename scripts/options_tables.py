"""Rewrites the tables in docs/api.md and docs/vllm.md from the declarations: python -m scripts.options_tables"""

import re
from pathlib import Path

from unmask import EngineConfig, SamplingParams
from unmask.config import foreign
from unmask.config.options import flag_of, options_of

DOCS = Path(__file__).parent.parent / "docs"
FOREIGN = {"LLM": foreign.ENGINE, "chat": foreign.CALL, "SamplingParams": foreign.SAMPLING, "serve": foreign.SERVER}


def table(cls: type) -> str:
    rows = ["| name | meaning |", "|---|---|"]
    for option in options_of(cls):
        default = "" if option.default in (None, ()) else f"={option.default!r}"
        values = f" One of {', '.join(f'`{value}`' for value in option.values)}." if option.values else ""
        rows.append(f"| `{option.name}{default}` | {option.help}{values} |")
    return "\n".join(rows)


def foreign_table() -> str:
    rows = ["| of | status | arguments |", "|---|---|---|"]
    for of, arguments in FOREIGN.items():
        for status, ignored in (("ignored", True), ("refused", False)):
            names = [name for name, argument in arguments.items() if argument.ignored == ignored]
            if listed := ", ".join(f"`{flag_of(name) if of == 'serve' else name}`" for name in names):
                rows.append(f"| `{of}` | {status} | {listed} |")
    return "\n".join(rows)


def with_tables(page: str) -> str:
    """The page, with a new table after each of its markers."""
    tables = {f"options of {cls.__name__}": table(cls) for cls in (EngineConfig, SamplingParams)}
    tables["foreign arguments"] = foreign_table()
    return re.sub(rf"(<!-- ({'|'.join(tables)}) -->\n)(\|.*\n)*", lambda found: f"{found[1]}{tables[found[2]]}\n", page)


if __name__ == "__main__":
    for path in (DOCS / "api.md", DOCS / "vllm.md"):
        path.write_text(with_tables(path.read_text()))
