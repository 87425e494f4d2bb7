"""What the ranks of the verl tests import ahead of time."""

import verl.utils.checkpoint.megatron_checkpoint_manager
import verl.workers.engine  # noqa: F401
