// From sums to results, where the kernel does not go all the way: the residual, the epilogue and the
// rounding.
#include "cpu/common/convert.h"
#include "cpu/gemm/block.h"
#include "cpu/micro/micro.h"
#include "cpu/micro/narrow.h"

enum { PIECE = 128 };  // elements of a residual that are converted at a time

static void add_run(tv_dtype dtype, void *sums, tv_dtype given, const void *addends, int64_t count) {
  union {
    float floats[PIECE];
    double doubles[PIECE];
    uint64_t integers[PIECE];
  } piece;
  for (int64_t first = 0; first < count; first += PIECE) {
    const int64_t length = tv_min(count - first, PIECE);
    tv_cpu_convert(length, given, tv_gemm_advance(addends, first, given), dtype, &piece);
    for (int64_t i = 0; dtype == TV_FLOAT32 && i < length; i++) {
      ((float *)sums)[first + i] += piece.floats[i];
    }
    for (int64_t i = 0; dtype == TV_FLOAT64 && i < length; i++) {
      ((double *)sums)[first + i] += piece.doubles[i];
    }
    for (int64_t i = 0; dtype == TV_INT64 && i < length; i++) {
      ((uint64_t *)sums)[first + i] += piece.integers[i];
    }
  }
}

static void apply_to_doubles(const tv_epilogue *epilogue, double *sums, int64_t count) {
  float low = 0;
  float high = 0;
  if (tv_epilogue_as_clamp(epilogue, &low, &high)) {
    for (int64_t i = 0; i < count; i++) {
      const double raised = low > sums[i] ? low : sums[i];
      sums[i] = high < raised ? high : raised;
    }
    return;
  }
  for (int64_t i = 0; i < count; i++) {
    sums[i] = tv_epilogue_apply(epilogue, sums[i]);
  }
}

void tv_gemm_deliver(const tv_gemm_block *block, tv_dtype dtype, void *sums) {
  const tv_micro *micro = tv_micro_get();
  const int64_t columns = tv_span_length(block->columns);
  const tv_rows summed = {dtype, sums, {columns, NULL}};
  const bool rounds = dtype == TV_FLOAT32 && tv_is_narrow(block->c.dtype);
  const bool adds_while_rounding = rounds && block->residual.dtype == block->c.dtype;
  for (int64_t row = 0; block->residual.data != NULL && !adds_while_rounding && row < block->rows; row++) {
    add_run(dtype, tv_rows_at(summed, row), block->residual.dtype, tv_rows_at(block->residual, row), columns);
  }
  if (rounds) {
    micro->narrow->deliver(&(tv_narrow_block){.dtype = block->c.dtype,
                                              .sums = sums,
                                              .sum_stride = columns,
                                              .end_row = block->rows,
                                              .columns = columns,
                                              .y = (uint16_t *)block->c.data,
                                              .y_rows = block->c.map,
                                              .residual = adds_while_rounding ? block->residual.data : NULL,
                                              .residual_rows = block->residual.map,
                                              .epilogue = block->epilogue});
    return;
  }
  if (block->epilogue != NULL && dtype == TV_FLOAT32) {
    micro->activation->epilogue(block->epilogue, sums, block->rows, columns, columns);
  } else if (block->epilogue != NULL) {
    apply_to_doubles(block->epilogue, sums, block->rows * columns);
  }
  tv_rows_convert(summed, block->c, block->rows, columns);
}
