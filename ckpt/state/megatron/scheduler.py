"""Megatron's learning rate scheduler."""

from __future__ import annotations

from typing import Any

from ckpt.state.adapters import StatefulAdapter


class SchedulerAdapter(StatefulAdapter):
    """Its `load_state_dict` adds the saved steps to those that it has taken, so it has to start from none."""

    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler)

        def load(state: dict[str, Any]) -> None:
            scheduler.num_steps = 0
            scheduler.load_state_dict(state)

        self._set = load
