"""GPT-2: its settings, weights, forward and backward, optimizers and files.

The core:  config.py, tensors.py, stream.py, linear.py, block.py, gpt2.py, model.py, step.py
Options:   fp8.py and muon.py, which enter in step.py
Around it: decoder.py and sampling.py write text, and formats/ reads and writes models
"""
