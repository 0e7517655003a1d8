"""GPT-2: its settings, weights, forward and backward, optimizer and files."""
