"""Matmuls by cuBLASLt, called directly: CuPy's matmul cannot be captured in a graph.

cuBLASLt computes D = alpha A B + beta C on column-major matrices. Ours are row-major, which it
sees as their transposes, so out = a b is asked for as out' = b' a'.
"""

import ctypes
import math
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_int8, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

from llmcupy.kernels.arrays import Fp8
from llmcupy.kernels.runtime.compiler import nvidia_library

CupyArray = Any
Plan = tuple[c_void_p, list[c_void_p], Any]  # the operation, the four layouts, the algorithm
WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper
# Hopper sums FP8 products with fewer bits than fp32 has. Past this depth it must move the sum into
# fp32 now and then, which is slower.
FAST_DEPTH = 4096

# From cublasLt.h and library_types.h.
DATA_TYPES = {"float32": 0, "bfloat16": 14, "e4m3": 28, "e5m2": 29}
NOT_SUPPORTED = 15  # the status of a search that finds no algorithm
COMPUTE_32F = 68
TRANSA = 3  # attributes of an operation
TRANSB = 4
EPILOGUE = 7
BIAS_POINTER = 8
A_SCALE_POINTER = 17  # that of B follows
FAST_ACCUMULATION = 25
EPILOGUE_BIAS = 4  # a value of EPILOGUE
BATCH_COUNT = 5  # attributes of a layout
BATCH_STRIDE = 6
MAX_WORKSPACE = 1  # attributes of a preference
REDUCTION_SCHEMES = 3
ALIGNMENT_A = 5  # those of B, C and D follow
REDUCE_IN_COMPUTE_TYPE = 2  # a value of REDUCTION_SCHEMES


class Cublas:
    def __init__(self) -> None:
        self.library = nvidia_library("cublasLt")
        self.handle = self.create("")
        self.plans: dict[object, Plan] = {}

    def call(self, name: str, *args: Any, ok: int = 0) -> None:
        status = getattr(self.library, f"cublasLt{name}")(*args)
        if status not in (0, ok):
            raise RuntimeError(f"cublasLt{name} failed with status {status}")

    def create(self, kind: str, *args: Any) -> c_void_p:
        handle = c_void_p()
        self.call(f"{kind}Create", byref(handle), *args)
        return handle

    def set(self, kind: str, handle: c_void_p, attribute: int, value: Any) -> None:
        size = c_size_t(ctypes.sizeof(value))
        self.call(f"{kind}SetAttribute", handle, attribute, byref(value), size)

    def layout(self, x: CupyArray, fp8_format: str = "") -> tuple[c_void_p, bool]:
        """How cuBLASLt is to see x's transpose, and whether it must transpose to get it."""
        rows, columns = x.shape[-2:]
        down, across = (stride // x.itemsize for stride in x.strides[-2:])
        row_major = across == 1 and (down >= columns or rows == 1)
        if not row_major and columns > 1:
            return self.layout(x.swapaxes(-1, -2), fp8_format)[0], True
        sizes = (c_uint64(columns), c_uint64(rows), c_int64(max(down, columns)))
        layout = self.create("MatrixLayout", DATA_TYPES[fp8_format or x.dtype.name], *sizes)
        if x.ndim == 3:
            self.set("MatrixLayout", layout, BATCH_COUNT, c_int(len(x)))
            self.set("MatrixLayout", layout, BATCH_STRIDE, c_int64(x.strides[0] // x.itemsize))
        return layout, False

    def point_at(self, operation: c_void_p, bias: CupyArray, fp8: Sequence[Fp8]) -> None:
        """Tell an operation where its bias and its operands' units are, if it has them."""
        if bias is not None:
            self.set("MatmulDesc", operation, BIAS_POINTER, c_void_p(bias.data.ptr))
        for index, operand in enumerate(fp8):
            scale: CupyArray = operand.scale
            self.set("MatmulDesc", operation, A_SCALE_POINTER + index, c_void_p(scale.data.ptr))

    def plan(
        self,
        operands: list[CupyArray],
        alignments: list[int],
        bias: CupyArray,
        fp8: Sequence[Fp8] = (),
    ) -> Plan:
        formats = [operand.format for operand in fp8] + [""] * 4
        layouts, transposed = zip(*map(self.layout, operands, formats), strict=True)
        operation = self.create("MatmulDesc", COMPUTE_32F, DATA_TYPES["float32"])
        self.set("MatmulDesc", operation, TRANSA, c_int(transposed[0]))
        self.set("MatmulDesc", operation, TRANSB, c_int(transposed[1]))
        if bias is not None:
            self.set("MatmulDesc", operation, EPILOGUE, c_int(EPILOGUE_BIAS))
        if fp8 and len(operands[0]) <= FAST_DEPTH:
            self.set("MatmulDesc", operation, FAST_ACCUMULATION, c_int8(1))
        self.point_at(operation, bias, fp8)
        preference = self.create("MatmulPreference")
        self.set("MatmulPreference", preference, MAX_WORKSPACE, c_uint64(WORKSPACE_BYTES))
        self.set("MatmulPreference", preference, REDUCTION_SCHEMES, c_int(REDUCE_IN_COMPUTE_TYPE))
        for index, alignment in enumerate(alignments):
            self.set("MatmulPreference", preference, ALIGNMENT_A + index, c_int(alignment))
        # Take its first suggestion. Choosing the fastest by trial would change bits between runs.
        algorithm = (c_uint64 * 12)()
        found = c_int()
        question = (self.handle, operation, *layouts, preference)
        self.call("MatmulAlgoGetHeuristic", *question, 1, algorithm, byref(found), ok=NOT_SUPPORTED)
        if not found:
            b, a, _, out = (f"{x.shape} in {formats[k] or x.dtype}" for k, x in enumerate(operands))
            cure = "--dtype bf16" if fp8 else "multiples of 16 for -t and --width, or --dtype fp32"
            raise RuntimeError(f"cuBLASLt cannot multiply {a} by {b} to get {out}: use {cure}")
        return operation, list(layouts), algorithm

    def matmul(
        self,
        out: CupyArray,
        a: CupyArray,
        b: CupyArray,
        bias: CupyArray,
        scale: float,
        plus: tuple[float, CupyArray],
        fp8: Sequence[Fp8],
        work: CupyArray,
        stream: int,
    ) -> None:
        """What Host.matmul says, on a stream. In FP8, `fp8` has b's matrix and then a's."""
        beta, addend = plus
        operands = [b, a, addend, out]
        # The largest power of two, up to 256, that divides the address of each of their matrices.
        alignments = [math.gcd(256, x.data.ptr, *x.strides[:-2]) for x in operands]
        arrays = [(x.shape, x.strides, x.dtype) for x in operands]
        key = (bias is None, *alignments, *arrays, *(x.format for x in fp8))
        if key not in self.plans:
            self.plans[key] = self.plan(operands, alignments, bias, fp8)
        operation, layouts, algorithm = self.plans[key]
        self.point_at(operation, bias, fp8)
        A, B, C, D = zip((c_void_p(x.data.ptr) for x in operands), layouts, strict=True)
        formula = (byref(c_float(scale)), *A, *B, byref(c_float(beta)), *C, *D)
        how = (algorithm, c_void_p(work.data.ptr), c_size_t(WORKSPACE_BYTES), c_void_p(stream))
        self.call("Matmul", self.handle, operation, *formula, *how)
