"""Real trainers, which `make test-trainers` installs. torchtitan needs a newer torch, and so a run of its own."""

import multiprocessing
import os

import tests.support.ranks  # noqa: F401  Its list of modules to preload is replaced below.

HOSTS = os.environ.get("CKPT_HOSTS")
collect_ignore_glob = {"usual": ["test_torchtitan.py"], "torchtitan": ["test_[adlhv]*.py"]}.get(HOSTS, ["test_*.py"])

if HOSTS:
    os.environ.update(DS_ACCELERATOR="cpu", DS_BUILD_OPS="0", WANDB_MODE="disabled", HF_HUB_OFFLINE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", TORCHDYNAMO_DISABLE="1", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", VERL_USE_EXTERNAL_PLUGINS="ckpt")
    jobs = ["torchtitan"] if HOSTS == "torchtitan" else ["trainer", "accelerate", "lightning", "deepspeed", "verl"]
    multiprocessing.set_forkserver_preload(["pytest", *(f"tests.hosts.jobs.{name}" for name in jobs)])
