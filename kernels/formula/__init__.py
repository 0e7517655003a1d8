"""Attention's weights as a formula: its tree, its parser, its slopes, and its value in NumPy.

model/ and kernels/ both stand on this folder, and it imports neither.
"""
