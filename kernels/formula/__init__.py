"""Attention's weights as a formula: its tree, its parser, its derivatives, and its value in NumPy.

code.py writes the same as CUDA. The rest of kernels/ stands on this folder.
"""
