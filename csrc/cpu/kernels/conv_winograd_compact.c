// Multiplies by compact weights, which conv_winograd.h describes.
#include "cpu/kernels/conv_winograd.h"

enum { SIDE = 4, POINTS = SIDE * SIDE, DERIVED = 2 };

typedef struct chunk {
  const tv_micro *micro;
  tv_gemm_panel call;  // of point 0
  int64_t a_stride;
  int64_t c_stride;
  int64_t count;  // floats of one point's weights
} chunk;

// Each product also fetches its share of the next chunk, so that memory is kept busy throughout.
static void multiply_point(chunk *work, int point, const float *weights) {
  tv_gemm_panel call = work->call;
  call.a += point * work->a_stride;
  call.c += point * work->c_stride;
  call.b = weights;
  work->micro->gemm->multiply(&call);
  work->call.next_b = (const char *)call.next_b + call.next_bytes;
}

// A row of points, from the weights of its first, second and last.
static void multiply_row(chunk *work, int row, const float *given, float *scratch) {
  const float *second = given + work->count;
  const float *last = second + work->count;
  multiply_point(work, row * SIDE, given);
  multiply_point(work, row * SIDE + 1, second);
  multiply_point(work, row * SIDE + SIDE - 1, last);
  work->micro->winograd->derive(last, given, second, scratch, work->count);
  multiply_point(work, row * SIDE + DERIVED, scratch);
}

static void multiply_chunk(chunk *work, const float *weights, float *scratch) {
  const int64_t row_count = (SIDE - 1) * work->count;
  float *derived_row = scratch + work->count;
  multiply_row(work, 0, weights, scratch);
  multiply_row(work, 1, weights + row_count, scratch);
  multiply_row(work, SIDE - 1, weights + 2 * row_count, scratch);
  work->micro->winograd->derive(weights + 2 * row_count, weights, weights + row_count, derived_row,
                                row_count);
  multiply_row(work, DERIVED, derived_row, scratch);
}

static const float *locate_chunk(const tv_micro *micro, const tv_gemm *gemm, int64_t panel, int64_t step) {
  const tv_span columns = tv_gemm_panel_columns(micro, gemm->columns, panel);
  return gemm->b + TV_COMPACT_STORED * (columns.first * gemm->depth + step * (columns.end - columns.first));
}

// The depth is the outer loop, so that a chunk of the inputs stays in the cache while the weights stream
// through it.
void tv_compact_multiply(const tv_micro *micro, const tv_gemm *first, tv_span panels, int64_t a_stride,
                         int64_t c_stride, float *scratch) {
  static const int64_t whole_row = 0;
  for (int64_t step = 0; step < first->depth; step += TV_COMPACT_CHUNK) {
    const int64_t steps = tv_min(first->depth - step, TV_COMPACT_CHUNK);
    for (int64_t panel = panels.first; panel < panels.end; panel++) {
      const tv_span columns = tv_gemm_panel_columns(micro, first->columns, panel);
      const int64_t width = columns.end - columns.first;
      chunk work = {
          micro,
          {.end_row = first->rows,
           .columns = (int)width,
           .a = first->a + step,
           .a_rows = first->a_rows,
           .segments = &whole_row,
           .segment_count = 1,
           .segment_length = steps,
           .b_stride = width,
           .next_b = panel + 1 < panels.end ? locate_chunk(micro, first, panel + 1, step)
                                            : locate_chunk(micro, first, panels.first, step + steps),
           .next_bytes = TV_COMPACT_STORED * steps * width * (int64_t)sizeof(float) / POINTS,
           .c = first->c + columns.first,
           .c_rows = first->c_rows,
           .accumulate = step > 0},
          a_stride,
          c_stride,
          steps * width};
      multiply_chunk(&work, locate_chunk(micro, first, panel, step), scratch);
    }
  }
}
