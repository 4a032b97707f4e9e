"""Nothing that was released is taken away: names, members, parameters, defaults, flags and routes. Adding is fine.

At the next release, `python -m tests.test_released_api > tests/data/released/api.json` records its surface.
"""

import ast
import inspect
import json
from importlib import import_module
from pathlib import Path

from typer.main import get_command

from unmask.cli.main import build_app
from unmask.server.routes import API, PROBES

RECORD = Path(__file__).parent / "data" / "released" / "api.json"
MODULES = ["unmask", *(f"unmask.{name}" for name in ("mixins", "batch", "reasoning", "decisions", "protocol"))]
PROTOCOLS = {"__call__", "__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__len__", "__getitem__"}
# What the docs show, outside those modules' `__all__`.
SHOWN = {
    "unmask.demo.arithmetic": ["Problem", "unseen"],
    "unmask.demo.tasks": ["Problem", "TASKS", "Task"],
    "unmask.kernels.cpu": ["unavailable"],
}


def parameters(function):
    """Each name, and also `name@position`, `name=default` if that is a plain value, and `name!` if it is required."""
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    by_position = [f"{p.name}@{n}" for n, p in enumerate(listed) if p.kind is p.POSITIONAL_OR_KEYWORD]
    defaults = [f"{p.name}={p.default!r}" for p in listed if isinstance(p.default, str | int | float | tuple | None)]
    required = [f"{p.name}!" for p in listed if p.default is p.empty and p.kind not in stars]
    return [stars.get(p.kind, p.name) for p in listed] + by_position + defaults + required


def assigned(cls):
    """The attributes that its methods set on `self`."""
    nodes = (node for node in ast.walk(ast.parse(inspect.getsource(cls))) if isinstance(node, ast.Attribute))
    return [node.attr for node in nodes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"]


def members(name, cls):
    """Those that the package defines. A field may become a property, since both are read alike."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("unmask")]
    names = {member for base in own for member in [*vars(base), *inspect.get_annotations(base), *assigned(base)]}
    if "__init__" in names and not getattr(cls, "_is_protocol", False):
        yield f"{name}()", parameters(cls.__init__)
    public = sorted(member for member in names if member in PROTOCOLS or not member.startswith("_"))
    yield name, public
    for member in public:
        if inspect.isroutine(method := getattr(cls, member, None)) and not inspect.ismethoddescriptor(method):
            yield f"{name}.{member}()", parameters(method)


def surface():
    found = {}
    for module, names in ({module: import_module(module).__all__ for module in MODULES} | SHOWN).items():
        found[module] = sorted(names)
        for name in names:
            if callable(value := getattr(import_module(module), name)):
                path = f"{module}.{name}"
                found.update(members(path, value) if inspect.isclass(value) else {f"{path}()": parameters(value)})
    for name, command in get_command(build_app()).commands.items():
        found[f"$ unmask {name}"] = [flag for param in command.params for flag in (*param.opts, *param.secondary_opts)]
    found["routes"] = [f"{route.method}:{route.path_format}" for route in (*API, *PROBES)]
    return found


def test_all_that_was_released_is_still_there():
    released, today = json.loads(RECORD.read_text()), surface()
    broken = {}
    for owner, names in released.items():
        before, now = set(names.split()), set(today.get(owner, ()))
        lost = [name for name in before - now if not name.endswith("!")]
        newly_required = [name for name in now - before if name.endswith("!")]
        if lost or newly_required:
            broken[owner] = sorted(lost + newly_required)
    assert broken == {}


if __name__ == "__main__":
    print(
        json.dumps(
            {owner: " ".join(names) for owner, names in surface().items() if names or owner.endswith("()")}, indent=0
        )
    )
