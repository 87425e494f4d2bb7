"""The files of `torch.save`, read through an allow-list and without loading them whole."""

MODEL_NAMES = ("model", "state_dict", "model_state_dict")
"""What training scripts call the model in the dict that they save, in the order in which it is looked for."""
STEP_NAMES = ("global_step", "step")
"""The same for the number of steps that are done."""
