// Makes an operand of the FP8 products: a matrix over its unit, as it is and transposed, and the
// largest magnitude in it. GELU or its backward may come first, or taking off a mean row.
//
// A thread takes 16 rows of 8 columns and transposes them in its registers, so no shared memory is
// needed. A warp is 4 threads down and 8 across, which makes a tile, and stores 64 neighbouring
// bytes either way.
// Defines: MODE; Input, which is bf16, or u8 to transpose; IS_E5M2, or else e4m3; WARPS_DOWN and
// WARPS_ACROSS, in a block.
#include "fp8.cuh"
#include "gelu.cuh"

enum Mode { CAST, CENTRE, GELU, GELU_BACKWARD, TRANSPOSE };
typedef Pack<float, 8> Values;

// Eight neighbours of one row, before the cast.
INLINE Values values_at(const Input* inputs, const bf16* dgelus, i64 start) {
    const auto x = load<8>(inputs + start);
    const auto dgelu = MODE == GELU_BACKWARD ? load<8>(dgelus + start) : Pack<bf16, 8>{};
    Values values;
    UNROLL for (int i = 0; i < 8; i++) {
        if constexpr (MODE == CAST || MODE == CENTRE) values[i] = x[i];
        if constexpr (MODE == GELU) values[i] = gelu<true>(x[i]).value;
        if constexpr (MODE == GELU_BACKWARD) values[i] = gelu<true>(x[i]).slope * dgelu[i];
        if constexpr (MODE == TRANSPOSE) values[i] = half_to_float(u16(x[i]) << 8);  // from e5m2
    }
    return values;
}

// Rows and columns are multiples of 16. To centre, `sums` has the column sums of `summed` rows.
// GELU's backward writes its own there, one row for each 64.
KERNEL(32 * WARPS_DOWN * WARPS_ACROSS, 1)
to_fp8(u8* codes /* rows, columns */, u8* transposed /* columns, rows */, float* peak /* 1 */,
       float* sums, const Input* __restrict__ x /* rows, columns */,
       const bf16* __restrict__ dgelu /* rows, columns */, const float* unit /* 4 */, i64 rows,
       i64 columns, i64 summed) {
    const int warp = threadIdx.x / 32;
    const int lane = threadIdx.x % 32;
    const i64 row = 64 * (blockIdx.y * WARPS_DOWN + warp / WARPS_ACROSS) + lane / 8 * 16;
    const i64 column = 64 * (blockIdx.x * WARPS_ACROSS + warp % WARPS_ACROSS) + lane % 8 * 8;
    const bool inside = row < rows && column < columns;
    const float per_unit = MODE == TRANSPOSE ? 1 : 1 / unit[0];
    const float known_peak = *peak;
    float highest = 0;
    Values sum = {};

    if (inside) {
        const Values totals = MODE == CENTRE ? load<8>(sums + column) : Values{};
        uint4 of_column[8];
        UNROLL for (int word = 0; word < 4; word++) {
            // Four rows go out as they are.
            Values four[4];
            UNROLL for (int r = 0; r < 4; r++) {
                const i64 start = (row + 4 * word + r) * columns + column;
                four[r] = values_at(x, dgelu, start);
                UNROLL for (int i = 0; i < 8; i++) {
                    if constexpr (MODE == CENTRE) four[r][i] -= totals[i] * (1.f / summed);
                    highest = fmaxf(highest, fabsf(four[r][i]));
                    sum[i] += four[r][i];
                    four[r][i] *= per_unit;
                }
                if constexpr (MODE != TRANSPOSE) store_fp8<IS_E5M2>(codes + start, four[r]);
            }
            // They also make one word of each column.
            UNROLL for (int i = 0; i < 8; i++) {
                u32* words = reinterpret_cast<u32*>(of_column + i);
                words[word] = pack_fp8<IS_E5M2>(four[0][i], four[1][i], four[2][i], four[3][i]);
            }
        }
        UNROLL for (int i = 0; i < 8; i++) {
            __stwb(reinterpret_cast<uint4*>(transposed + (column + i) * rows + row), of_column[i]);
        }
    }

    // Positive floats are ordered as their bits are, and a maximum is the same in any order.
    if constexpr (MODE != TRANSPOSE) {
        highest = warp_reduce(highest, Max());
        if (lane == 0 && highest > known_peak) {
            atomicMax(reinterpret_cast<u32*>(peak), __float_as_uint(highest));
        }
    }
    if constexpr (MODE == GELU_BACKWARD) {
        UNROLL for (int i = 0; i < 8; i++) {
            sum[i] += __shfl_xor_sync(ALL_LANES, sum[i], 8);
            sum[i] += __shfl_xor_sync(ALL_LANES, sum[i], 16);
        }
        if (inside && lane < 8) store(sums + row / 64 * columns + column, sum);
    }
}
