// Describes the product kernels that are written over cpu/simd/vec.h, as the family TV_MICRO_GEMM_FAMILY.
#pragma once

#include <limits.h>

#include "base/memory.h"
#include "cpu/micro/blocks_body.h"
#include "cpu/micro/gemm_body.h"
#include "cpu/micro/gemm_pack_body.h"
#include "cpu/micro/gemm_small_body.h"

#define ELEMENT float
#define TYPED(name) name##_floats
#include "cpu/micro/gemm_dots_body.h"
#undef ELEMENT
#undef TYPED

#define ELEMENT double
#define TYPED(name) name##_doubles
#define MULTIPLY_ADD tv_doubles_fma
#include "cpu/micro/gemm_dots_body.h"
#include "cpu/micro/gemm_wide_body.h"
#undef ELEMENT
#undef TYPED
#undef MULTIPLY_ADD

#define ELEMENT uint64_t  // so that sums wrap
#define TYPED(name) name##_integers
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#include "cpu/micro/gemm_dots_body.h"
#include "cpu/micro/gemm_wide_body.h"
#undef ELEMENT
#undef TYPED
#undef MULTIPLY_ADD

// Rates are those of a core that multiplies two vectors in a cycle.
#define FLOAT_TILE                                                                              \
  .sums = TV_FLOAT32, .layout = TV_GEMM_PANELS, .tile_rows = GEMM_ROWS, .lanes = TV_VEC_WIDTH,  \
  .panel_width = GEMM_VECTORS * TV_VEC_WIDTH, .widest_panel = GEMM_WIDE_VECTORS * TV_VEC_WIDTH, \
  .longest_chain = TV_GEMM_LONGEST_CHAIN, .has_epilogue = true, .multiply = gemm_multiply,      \
  .multiply_row = gemm_multiply_row

#define SMALL_TILE(suffix) \
  .small_width = SMALL_VECTORS * TV_VEC_WIDTH, .multiply_small = small_multiply_##suffix

#define WIDENING_TILE \
  FLOAT_TILE, .features = TV_MICRO_FEATURES, .a = TV_FLOAT32, .step = 1, .rate = 2 * TV_VEC_WIDTH

#define WIDE_TILE(dtype, suffix)                                                                        \
  .name = "packed weights", .features = TV_MICRO_FEATURES, .a = (dtype), .b = (dtype), .sums = (dtype), \
  .layout = TV_GEMM_PANELS, .tile_rows = WIDE_ROWS, .lanes = WIDE_LANES,                                \
  .panel_width = WIDE_VECTORS * WIDE_LANES, .widest_panel = WIDE_VECTORS * WIDE_LANES, .step = 1,       \
  .longest_chain = TV_GEMM_LONGEST_CHAIN, .pack_b = wide_pack_##suffix, .multiply = wide_multiply_##suffix

#define DOTS(dtype, suffix)                                                                             \
  .name = "packed weights", .features = TV_MICRO_FEATURES, .a = (dtype), .b = (dtype), .sums = (dtype), \
  .layout = TV_GEMM_STRIDED, .tile_rows = 1, .lanes = 1, .panel_width = DOTS_COLUMNS,                   \
  .widest_panel = DOTS_COLUMNS, .step = 1, .longest_chain = TV_GEMM_LONGEST_CHAIN, .rate = 1,           \
  .pack_b = dots_pack_##suffix, .multiply = dots_multiply_##suffix

// They carry their own sums from block to block, so no chain is too long.
#define STREAMED_STRIPS                                                                                   \
  .features = TV_MICRO_FEATURES, .a = TV_FLOAT32, .sums = TV_FLOAT32, .layout = TV_GEMM_STRIPS,           \
  .tile_rows = BLOCKS_ROWS, .streamed_rows = INT_MAX, .lanes = TV_VEC_WIDTH,                              \
  .panel_width = BLOCKS_STRIPS * TV_VEC_WIDTH, .widest_panel = BLOCKS_STRIPS * TV_VEC_WIDTH, .step = 1,   \
  .longest_chain = INT64_MAX, .has_epilogue = true, .rate = TV_VEC_WIDTH * 1.4, .pack_a = blocks_prepare, \
  .multiply = blocks_multiply

static const tv_gemm_kernel gemm_kernels[] = {
    {WIDENING_TILE, SMALL_TILE(floats), .name = "packed weights", .b = TV_FLOAT32,
     // NOLINTNEXTLINE(bugprone-branch-clone): the two are equal at one width.
     .most_split_k = TV_VEC_WIDTH < 8 ? TV_VEC_WIDTH : 8, .pack_b = gemm_pack, .pack_strip = blocks_widen},
    {WIDENING_TILE, .name = "float16 weights", .b = TV_FLOAT16, .pack_b = gemm_pack_float16},
    {WIDENING_TILE, .name = "bfloat16 weights", .b = TV_BFLOAT16, .pack_b = gemm_pack_bfloat16},
#if TV_VEC_BFLOAT16_PAIRS
    // Subnormal numbers count as zero.
    {FLOAT_TILE, SMALL_TILE(pairs), .name = "native bfloat16", .features = TV_CPU_AVX512_BF16,
     .a = TV_BFLOAT16, .b = TV_BFLOAT16, .step = 2, .rate = 4 * TV_VEC_WIDTH, .pack_b = gemm_pack_pairs},
#endif
    {WIDE_TILE(TV_FLOAT64, doubles), .rate = 2.0 * sizeof(tv_vec) / sizeof(double)},
    {WIDE_TILE(TV_INT64, integers), .rate = 0.5 * sizeof(tv_vec) / sizeof(int64_t)},
    {DOTS(TV_FLOAT32, floats)},
    {DOTS(TV_FLOAT64, doubles)},
    {DOTS(TV_INT64, integers)},
    {STREAMED_STRIPS, .name = "int4 weights, streamed", .b = TV_INT4},
    {STREAMED_STRIPS, .name = "int8 weights, streamed", .b = TV_INT8},
};

const tv_gemm_family TV_MICRO_GEMM_FAMILY = {gemm_kernels, TV_COUNT_OF(gemm_kernels)};
