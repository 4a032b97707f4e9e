"""Rewrites the option tables in docs/api.md from their declarations: python -m scripts.options_tables"""

import re
from pathlib import Path

from unmask import EngineConfig, SamplingParams
from unmask.config.options import options_of

PAGE = Path(__file__).parent.parent / "docs" / "api.md"


def table(cls: type) -> str:
    rows = ["| name | meaning |", "|---|---|"]
    for option in options_of(cls):
        default = "" if option.default in (None, ()) else f"={option.default!r}"
        values = f" One of {', '.join(f'`{choice}`' for choice in option.values)}." if option.values else ""
        rows.append(f"| `{option.name}{default}` | {option.help}{values} |")
    return "\n".join(rows)


def with_tables(page: str) -> str:
    for cls in (EngineConfig, SamplingParams):
        marker = f"<!-- options of {cls.__name__} -->\n"
        before, after = page.split(marker)
        page = before + marker + table(cls) + "\n" + re.sub(r"\A(\|.*\n)*", "", after)
    return page


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text()))
