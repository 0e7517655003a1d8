"""The back ends, NumPy and CUDA, and their operations. README.md is a map of this folder."""

if __name__ == "kernels":  # `from kernels import library` in a clone
    import clone  # noqa: F401
