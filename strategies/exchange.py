"""The place from which backends outside ckpt import `deliver`."""

from ckpt.core.shard import deliver

__all__ = ["deliver"]
