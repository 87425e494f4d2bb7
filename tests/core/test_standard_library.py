"""A build of Python has only the constants and calls that its builder's headers had. conda's lacks several."""

import ast
import importlib
from pathlib import Path

import ckpt

MODULES = ("errno", "fcntl", "mmap", "os", "resource", "select", "selectors", "signal", "socket", "time")


def test_this_python_has_every_system_name_that_is_used_without_a_check():
    lacking = []
    package = Path(ckpt.__file__).parent
    for file in (file for part in package.iterdir() for file in (part.rglob("*.py") if part.is_dir() else [part])):
        text = file.read_text()
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in MODULES:
                module, name = node.value.id, node.attr
                is_unchecked = f"import {module}\n" in text and f'hasattr({module}, "{name}")' not in text
                if is_unchecked and not hasattr(importlib.import_module(module), name):
                    lacking.append(f"{file.relative_to(package)}: {module}.{name}")
    assert lacking == []
