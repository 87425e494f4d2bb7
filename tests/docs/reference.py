"""Writes docs/api.md from the docstrings of the public names: `python -m tests.docs.reference`.

The source is read and not imported, since each plug-in needs its trainer.
"""

import re
import textwrap

import griffe

from tests.support.pages import ROOT
from tests.test_public_api import MODULES, PLUG_INS, SNAPSHOT

PAGE = ROOT / "docs" / "api.md"
OPENING = """\
# API reference

<!-- Made from the docstrings by `python -m tests.docs.reference`. Edit those, not this page. -->

These are all the public names. A program that is written against them, or against the imports that
[Extending ckpt](extending.md) shows, keeps working in every later release. Everything else may change.

A checkpoint that a release has written opens in every later one, and `tests/fixtures/` keeps a tiny checkpoint of each
backend and [format version](format.md) to show it. The reverse does not hold: a release that knows only version 1
refuses version 2, and says to upgrade.
"""
SECTIONS = ("Args", "Attributes", "Returns", "Yields", "Raises")
FIRST = ("CheckpointManager", "save", "async_save", "load", "read", "Run", "ElasticSampler", "LocalTier")
ORDER = ("ckpt", *PLUG_INS, *MODULES[1:])


def as_markdown(docstring):
    """A section such as `Args:` becomes a list, and an indented example a block of code."""
    for block in re.split(r"\n\n+(?! )", docstring.value):
        title, _, body = block.partition(":\n")
        if title not in SECTIONS:
            yield block
        elif title in ("Returns", "Yields"):
            yield f"**{title}:** {textwrap.dedent(body)}"
        else:
            entries = re.split(r"\n(?! )", textwrap.dedent(body))
            listed = (re.sub(r"^([\w*., ]+): ", r"`\1`: ", entry).replace("\n    ", "\n  ") for entry in entries)
            yield f"**{title.replace('Args', 'Arguments')}:**\n\n" + "\n".join(f"- {entry}" for entry in listed)


def default_of(parameter, function):
    """A constant of ours is shown by its value."""
    default = parameter.default
    if isinstance(default, griffe.ExprName) and default.canonical_path.startswith("ckpt."):
        return function.modules_collection[default.canonical_path].value
    return default


def signature(name, function):
    parts, kinds = [], griffe.ParameterKind
    for parameter in function.parameters:
        if parameter.kind is kinds.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if stars := {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind):
            parts.append(stars + parameter.name)
        elif parameter.name not in ("self", "cls"):
            parts.append(parameter.name + ("" if parameter.required else f"={default_of(parameter, function)}"))
    return "```\n" + textwrap.fill(f"{name}({', '.join(parts)})", 100, subsequent_indent="    ") + "\n```"


def entry(name, thing, level):
    yield f"{'#' * level} {name}"
    if thing.is_function:
        yield signature(name, thing)
    elif thing.is_class and "__init__" in thing.all_members:
        yield signature(name, thing.all_members["__init__"])
    if thing.is_class and (bases := [base.name for base in thing.resolved_bases if base.name in pinned_classes()]):
        yield f"A subclass of `{bases[0]}`."
    assert thing.docstring, f"{name} is public, and has no docstring"
    yield from as_markdown(thing.docstring)


def pinned_classes():
    return re.findall(r"^class (\w+)", SNAPSHOT.read_text(), re.MULTILINE)


def members(name, cls):
    """The pinned members that the class explains itself. Its docstring covers the other fields."""
    pinned = re.findall(rf"^    {name}\.([a-z]\w*)", SNAPSHOT.read_text(), re.MULTILINE)
    public_bases = [base for base in cls.mro() if base.name in pinned_classes()]
    for key, member in {**cls.members, **cls.inherited_members}.items():
        is_inherited = any(key in base.all_members for base in public_bases)
        is_new_here = (key in cls.members and member.docstring) if is_inherited else member.is_function
        if key in pinned and (is_new_here or (member.docstring and not is_inherited)):
            yield from entry(f"{name}.{key}", member, 4)


def names_in(module):
    return sorted(module.exports, key=lambda name: FIRST.index(name) if name in FIRST else len(FIRST))


def row(path, module):
    listed = ", ".join(f"`{name}`" for name in names_in(module))
    return f"| [`{path}`](#{path.replace('.', '')}) | {listed} |"


def blocks():
    package = griffe.load("ckpt", search_paths=[ROOT], allow_inspection=False)
    modules = {path: package.modules_collection[path] for path in ORDER}
    homes = {}
    for path, module in modules.items():
        for name in module.exports:
            homes.setdefault(module[name].canonical_path, path)

    yield OPENING.rstrip()
    yield "\n".join(["| Module | Names |", "|---|---|", *(row(path, module) for path, module in modules.items())])
    for path, module in modules.items():
        yield f"## {path}"
        for name in names_in(module):
            thing = module[name]
            if (home := homes[thing.canonical_path]) != path:
                yield f"### {name}\n\nThe same as `{home}.{name}`."
                continue
            yield from entry(name, thing, 3)
            if thing.is_class and path in MODULES:
                yield from members(name, thing)


def text():
    return "\n\n".join(blocks()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
