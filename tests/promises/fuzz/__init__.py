"""Coverage-guided fuzzing of the parsers. `python -m tests.promises.fuzz FOLDER [libFuzzer options]` runs it."""
