"""The folders that trainers write, under the names that a manager gives the same things. No trainer is imported."""

TRAINER_STATE = "trainer_state.json"
"""The file that transformers' Trainer writes last."""
ZERO_MODEL_FILE = r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt"
