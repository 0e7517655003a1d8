"""interface.py's FP8 operations, for each back end. Only --dtype fp8 needs them."""
