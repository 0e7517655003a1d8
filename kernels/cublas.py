"""Matrix products by cuBLASLt, called directly because CuPy's matmul cannot be captured in a graph."""

import ctypes
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from cuda.pathfinder import load_nvidia_dynamic_lib

from .reference import Array

WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper
# From cublasLt.h and library_types.h.
DATA_TYPES, COMPUTE_32F = {"float32": 0, "bfloat16": 14}, 68
TRANSA, TRANSB, EPILOGUE, BIAS_POINTER, EPILOGUE_BIAS = 3, 4, 7, 8, 4
BATCH_COUNT, BATCH_STRIDE = 5, 6
MAX_WORKSPACE, REDUCTION_SCHEMES, ALIGNMENT_A, REDUCE_IN_COMPUTE_TYPE = 1, 3, 5, 2


class Cublas:
    def __init__(self) -> None:
        self.library = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
        self.handle = self.create("")
        self.plans: dict[object, tuple[c_void_p, list[c_void_p], Any]] = {}

    def call(self, name: str, *args: Any) -> None:
        if status := getattr(self.library, f"cublasLt{name}")(*args):
            raise RuntimeError(f"cublasLt{name} failed with status {status}")

    def create(self, kind: str, *args: Any) -> c_void_p:
        self.call(f"{kind}Create", byref(handle := c_void_p()), *args)
        return handle

    def set(self, kind: str, handle: c_void_p, attribute: int, value: Any) -> None:
        self.call(
            f"{kind}SetAttribute", handle, attribute, byref(value), c_size_t(ctypes.sizeof(value))
        )

    def layout(self, x: Array) -> tuple[c_void_p, bool]:
        """How column-major cuBLAS is to see x's transpose, and whether it must transpose to get it."""
        (rows, columns), (down, across) = (
            x.shape[-2:],
            (stride // x.itemsize for stride in x.strides[-2:]),
        )
        if transposed := not (across == 1 and (down >= columns or rows == 1)) and columns > 1:
            rows, columns, down = columns, rows, across
        sizes = c_uint64(columns), c_uint64(rows), c_int64(max(down, columns))
        layout = self.create("MatrixLayout", DATA_TYPES[x.dtype.name], *sizes)
        if x.ndim == 3:
            self.set("MatrixLayout", layout, BATCH_COUNT, c_int(len(x)))
            self.set("MatrixLayout", layout, BATCH_STRIDE, c_int64(x.strides[0] // x.itemsize))
        return layout, transposed

    def plan(
        self, operands: list[Array], alignments: list[int], bias: Array | None
    ) -> tuple[Any, list[Any], Any]:
        layouts, transposed = zip(*map(self.layout, operands), strict=True)
        operation, preference = (
            self.create("MatmulDesc", COMPUTE_32F, 0),
            self.create("MatmulPreference"),
        )
        self.set("MatmulDesc", operation, TRANSA, c_int(transposed[0]))
        self.set("MatmulDesc", operation, TRANSB, c_int(transposed[1]))
        if bias is not None:
            self.set("MatmulDesc", operation, EPILOGUE, c_int(EPILOGUE_BIAS))
            self.set("MatmulDesc", operation, BIAS_POINTER, c_void_p(bias.data.ptr))
        self.set("MatmulPreference", preference, MAX_WORKSPACE, c_uint64(WORKSPACE_BYTES))
        self.set("MatmulPreference", preference, REDUCTION_SCHEMES, c_int(REDUCE_IN_COMPUTE_TYPE))
        for index, alignment in enumerate(alignments):
            self.set("MatmulPreference", preference, ALIGNMENT_A + index, c_int(alignment))
        # Its first suggestion, not the fastest by trial: a choice by the clock would change the bits between runs.
        algorithm, found = (c_uint64 * 12)(), c_int()
        self.call(
            "MatmulAlgoGetHeuristic",
            self.handle,
            operation,
            *layouts,
            preference,
            1,
            algorithm,
            byref(found),
        )
        if not found:
            raise RuntimeError(
                f"cuBLASLt has no algorithm for the shapes {[x.shape for x in operands]}"
            )
        return operation, list(layouts), algorithm

    def matmul(
        self,
        out: Array,
        a: Array,
        b: Array,
        bias: Array | None,
        add: bool,
        work: Array,
        stream: int,
    ) -> None:
        operands = [b, a, out, out]  # row-major out = a b is column-major out' = b' a'
        bits = [x.data.ptr | 256 | (x.strides[0] if x.ndim == 3 else 0) for x in operands]
        alignments = [low & -low for low in bits]
        key = (bias is None, *alignments, *((x.shape, x.strides, x.dtype) for x in operands))
        if key not in self.plans:
            self.plans[key] = self.plan(operands, alignments, bias)
        operation, layouts, algorithm = self.plans[key]
        if bias is not None:
            self.set("MatmulDesc", operation, BIAS_POINTER, c_void_p(bias.data.ptr))
        A, B, C, D = (
            (c_void_p(x.data.ptr), layout) for x, layout in zip(operands, layouts, strict=True)
        )
        rest = algorithm, c_void_p(work.data.ptr), c_size_t(WORKSPACE_BYTES), c_void_p(stream)
        self.call(
            "Matmul",
            self.handle,
            operation,
            byref(c_float(1)),
            *A,
            *B,
            byref(c_float(add)),
            *C,
            *D,
            *rest,
        )
