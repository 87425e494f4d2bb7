"""Hugging Face's folders, for reading."""

from ckpt.core.hints import Hints

HINTS = Hints(layouts={"model": "huggingface"})
FOLDER = "huggingface"
"""Where a checkpoint keeps a model's config and tokenizer."""
PICKLED_WEIGHTS = r"(.*pytorch_model.*|adapter_model)\.bin"
"""The names of the files of weights that `torch.save` wrote, as opposed to `training_args.bin` and the like."""
GENERATION_CONFIG = f"{FOLDER}/generation_config.json"
