"""llmcupy: a small GPT-2 trainer in Python and raw CUDA. Start reading at train.py."""

VERSION = "0.4.0"  # pyproject.toml reads it here


class Mistake(ValueError):
    """A wrong flag or file. The message names the cause and the cure. Other errors are our bugs."""
