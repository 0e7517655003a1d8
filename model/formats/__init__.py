"""Models in files: our checkpoints, and llm.c's and Hugging Face's in and out. See load.py."""
