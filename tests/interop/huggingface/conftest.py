from tests.tools.conftest import cli

__all__ = ["cli"]
