"""These tests run the real vLLM, which only the environment of `make test-vllm` has."""

import importlib.util
import multiprocessing

import tests.support.ranks  # noqa: F401  It chooses what to preload, so it has to come first.

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    # Every engine lives in a rank, which takes its processes along when it ends. So vLLM is imported only once.
    multiprocessing.set_forkserver_preload(
        [
            "tests.support.vllm_cpu",
            "vllm.v1.worker.cpu_worker",
            "tests.interop.vllm.engine.oracle",
            "tests.support.megatron_models",
            "ckpt.interop.vllm",
            "peft",
            "pytest",
        ]
    )
