// Multiplies by compact weights, which winograd.h describes.
#include "cpu/conv/winograd.h"

enum { SIDE = 4, POINTS = SIDE * SIDE, DERIVED = 2 };

typedef struct chunk {
  const tv_micro *micro;
  const tv_gemm_kernel *wide;
  tv_gemm_call call;  // of point 0
  int64_t a_stride;
  int64_t c_stride;
  int64_t count;  // of one point's weights
} chunk;

// The weights of some points that follow each other. Those that are derived are always float32.
typedef struct points {
  const tv_gemm_kernel *kernel;
  const char *data;
} points;

static points skip(points weights, int64_t count) {
  weights.data += count * tv_conv_element_bytes(weights.kernel->b);
  return weights;
}

// Each product also fetches its share of the next chunk, so that memory is kept busy throughout.
static void multiply_point(chunk *work, int point, points weights) {
  tv_gemm_call call = work->call;
  call.kernel = weights.kernel;
  call.a = (const float *)call.a + point * work->a_stride;
  call.c = (float *)call.c + point * work->c_stride;
  call.b = weights.data;
  weights.kernel->multiply(&call);
  work->call.next_b = (const char *)call.next_b + call.next_bytes;
}

// The third along an axis, from the first, second and last, each of so many elements.
static points derive(const chunk *work, points given, int64_t count, float *target) {
  work->micro->winograd->derive(given.kernel->b == TV_FLOAT16, skip(given, 2 * count).data, given.data,
                                skip(given, count).data, target, count);
  return (points){work->wide, (const char *)target};
}

static void multiply_row(chunk *work, int row, points given, float *scratch) {
  multiply_point(work, row * SIDE, given);
  multiply_point(work, row * SIDE + 1, skip(given, work->count));
  multiply_point(work, row * SIDE + SIDE - 1, skip(given, 2 * work->count));
  multiply_point(work, row * SIDE + DERIVED, derive(work, given, work->count, scratch));
}

static void multiply_chunk(chunk *work, points given, float *scratch) {
  const int64_t row_count = (SIDE - 1) * work->count;
  multiply_row(work, 0, given, scratch);
  multiply_row(work, 1, skip(given, row_count), scratch);
  multiply_row(work, SIDE - 1, skip(given, 2 * row_count), scratch);
  multiply_row(work, DERIVED, derive(work, given, row_count, scratch + work->count), scratch);
}

static points locate_chunk(const tv_gemm *gemm, int64_t panel, int64_t step) {
  const tv_span columns = tv_gemm_panel_columns(gemm->kernel, gemm->columns, panel);
  return skip((points){gemm->kernel, gemm->b.data},
              TV_COMPACT_STORED * (columns.first * gemm->depth + step * (columns.end - columns.first)));
}

// The depth is the outer loop, so that a chunk of the inputs stays in the cache while the weights stream
// through it.
void tv_compact_multiply(const tv_micro *micro, const tv_gemm *first, tv_span panels, int64_t a_stride,
                         int64_t c_stride, float *scratch) {
  static const int64_t whole_row = 0;
  const tv_gemm_kernel *wide = tv_gemm_find(TV_FLOAT32, TV_FLOAT32, TV_GEMM_PANELS);
  for (int64_t step = 0; step < first->depth; step += TV_COMPACT_CHUNK) {
    const int64_t steps = tv_min(first->depth - step, TV_COMPACT_CHUNK);
    for (int64_t panel = panels.first; panel < panels.end; panel++) {
      const tv_span columns = tv_gemm_panel_columns(first->kernel, first->columns, panel);
      const int64_t width = columns.end - columns.first;
      chunk work = {
          micro,
          wide,
          {.rows = first->rows,
           .columns = (int)width,
           .a = (const float *)first->a.data + step,
           .a_rows = first->a.map,
           .segments = &whole_row,
           .segment_count = 1,
           .segment_length = steps,
           .b_stride = width,
           .next_b = panel + 1 < panels.end ? locate_chunk(first, panel + 1, step).data
                                            : locate_chunk(first, panels.first, step + steps).data,
           .next_bytes = TV_COMPACT_STORED * steps * width * tv_conv_element_bytes(first->kernel->b) / POINTS,
           .c = (float *)first->c.data + columns.first,
           .c_rows = first->c.map,
           .accumulate = step > 0},
          a_stride,
          c_stride,
          steps * width};
      multiply_chunk(&work, locate_chunk(first, panel, step), scratch);
    }
  }
}
