"""The public names and their signatures are those in `public_api.txt`.

After a deliberate addition, `python -m tests.test_public_api` writes that file again. No line may change in a way
that breaks a program.
"""

import dataclasses
import importlib
import inspect
import re
import typing
from pathlib import Path

SNAPSHOT = Path(__file__).with_name("public_api.txt")
DOCS = Path(__file__).parents[1] / "docs"
MODULES = ("ckpt", "ckpt.interop.megatron", "ckpt.interop.vllm", "ckpt.strategies", "ckpt.storage")
PLUG_INS = ("ckpt.interop.huggingface", "ckpt.interop.lightning", "ckpt.interop.torchtitan", "ckpt.interop.verl")
"""Their classes have their hosts' signatures, and tests/hosts uses each."""
PROTOCOLS = ("__enter__", "__exit__", "__iter__", "__len__")


def signature(function):
    """Without annotations, since a type may be renamed or widened without breaking a caller."""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([p for p in parameters if p.name != "self"]))


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "ckpt"


def describe_class(name, cls):
    own = {key: member for base in reversed(cls.__mro__) if is_ours(base) for key, member in vars(base).items()}
    has_constructor = ("__init__" in own or "_fields" in own) and typing.Protocol not in cls.__bases__
    public = {getattr(module, n) for module in map(importlib.import_module, MODULES) for n in module.__all__}
    bases = [b.__name__ for b in cls.__mro__[1:] if b in public or (b.__module__ == "builtins" and b is not object)]
    constructor = signature(cls if "_fields" in own else cls.__init__) if has_constructor else ""
    yield f"class {name}{constructor}{' is ' * bool(bases)}{', '.join(bases)}"
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for key in sorted(fields | own.keys()):
        if key in PROTOCOLS or not key.startswith("_"):
            member = getattr(cls, key, None)
            kind = "  (abstract)" if getattr(member, "__isabstractmethod__", False) else ""
            is_method = inspect.isfunction(member) or inspect.ismethod(member)
            yield f"    {name}.{key}{signature(member) if is_method else ''}{kind}"


def describe():
    classes = {}
    for module in map(importlib.import_module, MODULES):
        yield f"# {module.__name__}"
        for name in sorted(module.__all__):
            value = getattr(module, name)
            if inspect.isclass(value) and classes.setdefault(value, name) != name:
                yield f"{name} = {classes[value]}"
            elif inspect.isclass(value):
                yield from describe_class(name, value)
            else:
                yield f"{name}{signature(value) if inspect.isfunction(value) else ''}"
        yield ""


def optional_member(line):
    """Its name, if the line is a member that a class may gain without breaking a program."""
    match = re.match(r" +\w+\.(\w+)", line)
    return match[1] if match and not line.endswith("(abstract)") else None


def test_the_names_and_signatures_are_the_pinned_ones():
    actual, pinned = list(filter(None, describe())), list(filter(None, SNAPSHOT.read_text().splitlines()))
    assert [line for line in actual if line in pinned or not optional_member(line)] == pinned


if __name__ == "__main__":
    # Of a class's members, the public ones are those that are pinned already, or that the docs name in code.
    manual = "".join(page.read_text() for page in DOCS.glob("*.md") if page.name != "api.md")
    named = {None, *PROTOCOLS, *re.findall(r"\w+", " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", manual)))}
    pinned = SNAPSHOT.read_text().splitlines()
    SNAPSHOT.write_text("\n".join(line for line in describe() if line in pinned or optional_member(line) in named))
