"""Runs all harnesses in one process. An input's first byte chooses the harness.

FOLDER/counts.json gets the number of inputs for each, and FOLDER/finds each input that raised something other than a
CheckpointError, once for each place that raised. libFuzzer itself ends the run at a crash, a hang or too much memory.
"""

import collections
import json
import logging
import random
import sys
import traceback
import warnings
from pathlib import Path

import atheris
import torch  # noqa: F401 Imported first, so that its imports do not pass through the instrumenting hook.

with atheris.instrument_imports(include=["ckpt"], enable_loader_override=False):
    import ckpt.interop.megatron.state.buckets
    import ckpt.manager.run
    import ckpt.strategies.delta.load
    import ckpt.strategies.huggingface.load
    import ckpt.strategies.megatron.load
    import ckpt.strategies.torch_dist.load
    import ckpt.strategies.torch_dist.verified
    import ckpt.strategies.torch_save.load
    import ckpt.strategies.torch_save.per_rank
    import ckpt.strategies.trainers.folders
    import ckpt.strategies.zarr.load
    import ckpt.tools.highlights

from tests.promises.fuzz.harnesses import HARNESSES

AWKWARD = [
    *(None, True, -1, 0, 1, 2, 3, 16, 2**31, 2**40, 2**62, 2**63, 10**30, 0.5, 4.0, float("inf"), float("nan")),
    *("", "a", "..", "../a", "/a", "a\0", "\ud800", "x" * 300, [], {}, [[]], [0, 2**40], ["a", 2**40], [1] * 70),
    *({"range": [0, 2**40, 1]}, "tensor", "tensor 0", "tensor 3", "tensor 2 2"),
]


def _change_a_node(tree, rng):
    """Changes to single bytes rarely leave JSON valid, and so rarely get past its parser."""
    places, pending = [], [tree]
    while pending:
        node = pending.pop()
        names = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
        places += [(node, name) for name in names]
        pending += [node[name] for name in names]
    (node, name), (other, other_name) = rng.choice(places), rng.choice(places)
    if (kind := rng.random()) < 0.1:
        del node[name]
    elif kind < 0.2 and isinstance(node, dict):
        node[str(rng.choice([*AWKWARD, other_name]))] = node.pop(name)
    else:
        node[name] = json.loads(json.dumps(other[other_name] if kind < 0.4 else rng.choice(AWKWARD)))
    return tree


def main(folder, options):
    warnings.simplefilter("ignore")
    logging.disable()
    for name in ("corpus", "finds"):
        (folder / name).mkdir(parents=True)
    harnesses = [(name, *make(folder / name)) for name, make in HARNESSES.items()]
    for number, (name, start, run) in enumerate(harnesses):
        run(start)  # A harness that refused its own good input would test nothing.
        (folder / "corpus" / name).write_bytes(bytes([number]) + start)
    counts = collections.Counter()

    def mutate(data, max_size, seed):
        rng = random.Random(seed)
        if not data or rng.random() < 0.3:  # Otherwise the corpus fills with inputs that fail at once.
            number = rng.randrange(len(harnesses))
            data = bytes([number]) + harnesses[number][1]
        try:
            if rng.random() < 0.8:
                return (data[:1] + json.dumps(_change_a_node(json.loads(data[1:]), rng)).encode())[:max_size]
        except (ValueError, IndexError, RecursionError):
            pass
        return data[:1] + atheris.Mutate(data[1:], max_size - 1)

    def attempt(data):
        name, _, run = harnesses[data[0] % len(harnesses) if data else 0]
        counts[name] += 1
        try:
            run(data[1:])
        except ckpt.CheckpointError:
            pass
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            find = folder / "finds" / f"{name}-{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            if not find.exists():
                find.write_bytes(data[1:])
                traceback.print_exc()
        if counts.total() % 100 == 0:  # libFuzzer ends the process without returning.
            (folder / "counts.json").write_text(json.dumps(counts))

    bounds = ["-max_len=8192", "-timeout=30", "-rss_limit_mb=2048", f"-artifact_prefix={folder}/finds/"]
    atheris.Setup([sys.argv[0], str(folder / "corpus"), *bounds, *options], attempt, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
