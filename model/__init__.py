"""GPT-2: its settings, weights, forward and backward, optimizer and files.

The core:  config.py, parameters.py, block.py, activations.py, gpt2.py, optimizer.py, step.py
Options:   dropout.py, fp8.py and muon.py, each of which enters in step.py's Trainer
Around it: decoder.py and sampling.py write text, and formats/ reads and writes models
"""
