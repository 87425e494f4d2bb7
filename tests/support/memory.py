"""Measure how much memory a block of code needs, with the kernel's own high-water mark."""

import re
from pathlib import Path


def resident():
    return _status("VmRSS")


def peak_growth(function):
    """How many bytes the resident set rose above its starting size while `function` ran."""
    Path("/proc/self/clear_refs").write_text("5")
    start = resident()
    function()
    return _status("VmHWM") - start


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024
