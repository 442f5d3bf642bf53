#include "cpu/gemm/int8_panels.h"

#include <string.h>

#include "base/memory.h"

enum {
  GATHERED_ROWS = 128,  // of a panel, that wait on the stack to be packed
  CHUNK = 16,           // Loops of a constant length become vector code.
};

// In cycles, for each row.
static const double JOINING_CYCLES = 2;   // to add up one vector's lanes under split-K
static const double PADDING_CYCLES = 12;  // to copy a plain row that is not whole steps

static double row_cycles(const tv_gemm_kernel *kernel, int64_t segments, int64_t length, int64_t columns) {
  const int64_t width = tv_gemm_padded_width(kernel, columns);
  const int64_t padded = tv_round_up(length, kernel->step);
  const double cycles = (double)(segments * padded * width) / kernel->rate;
  const double copying = segments == 1 && padded > length ? PADDING_CYCLES : 0;
  const double joining =
      kernel->step > TV_GEMM_INT8_STEP ? JOINING_CYCLES * (double)width / kernel->lanes : 0;
  return cycles + copying + joining;
}

const tv_gemm_kernel *tv_gemm_choose_int8(int64_t segments, int64_t length, int64_t columns) {
  const tv_gemm_kernel *best = tv_gemm_find_int8();
  const tv_gemm_kernel *split = NULL;
  for (int64_t index = tv_gemm_kernel_index(best) + 1;
       (split = tv_gemm_kernel_at(index)) != NULL && tv_gemm_is_int8(split) &&
       split->step > TV_GEMM_INT8_STEP;
       index++) {
    if (columns <= split->panel_width &&
        row_cycles(split, segments, length, columns) < row_cycles(best, segments, length, columns)) {
      best = split;
    }
  }
  return best;
}

static int64_t head_bytes(const tv_gemm_kernel *kernel, int64_t steps, int64_t width) {
  const int64_t marks = kernel->mark != NULL ? steps + kernel->step * width : 0;
  return tv_round_up(width * (int64_t)sizeof(int32_t) + marks, TV_ALIGNMENT);
}

static int64_t panel_bytes(const tv_gemm_kernel *kernel, int64_t steps, int64_t width) {
  return head_bytes(kernel, steps, width) + tv_round_up(steps * kernel->step * width, TV_ALIGNMENT);
}

tv_int8_panel tv_int8_panel_at(const tv_gemm_kernel *kernel, const void *start, int64_t steps,
                               int64_t columns) {
  const int64_t width = tv_gemm_padded_width(kernel, columns);
  return (tv_int8_panel){.sums = (int32_t *)start,
                         .marks = (uint8_t *)start + width * sizeof(int32_t),
                         .weights = (int8_t *)start + head_bytes(kernel, steps, width),
                         .width = width,
                         .bytes = panel_bytes(kernel, steps, width)};
}

int64_t tv_gemm_packed_int8_bytes(const tv_gemm_kernel *kernel, int64_t depth, int64_t columns) {
  const int64_t steps = tv_divide_up(depth, kernel->step);
  const int64_t rest = tv_gemm_padded_width(kernel, columns % kernel->panel_width);
  return columns / kernel->panel_width * panel_bytes(kernel, steps, kernel->panel_width) +
         (rest > 0 ? panel_bytes(kernel, steps, rest) : 0);
}

static int64_t padded_segment(const tv_int8_filter *filter, const tv_gemm_kernel *kernel) {
  return tv_round_up(filter->segment_taps * filter->inputs, kernel->step);
}

static int64_t padded_depth(const tv_int8_filter *filter, const tv_gemm_kernel *kernel) {
  return filter->taps / filter->segment_taps * padded_segment(filter, kernel);
}

tv_int8_filter tv_int8_filter_of(const tv_gemm_kernel *kernel, const tv_gemm_matrix *b, int64_t depth,
                                 int64_t columns) {
  return (tv_int8_filter){.kernel = tv_gemm_kernel_index(kernel),
                          .groups = 1,
                          .inputs = depth,
                          .columns = columns,
                          .input_stride = b->row_stride,
                          .column_stride = b->column_stride,
                          .taps = 1,
                          .segment_taps = 1,
                          .is_unsigned = b->dtype == TV_UINT8};
}

int64_t tv_int8_filter_panels(const tv_int8_filter *filter) {
  return filter->groups * tv_gemm_panel_count(tv_gemm_kernel_at(filter->kernel), filter->columns);
}

int64_t tv_int8_filter_bytes(const tv_int8_filter *filter) {
  const tv_gemm_kernel *kernel = tv_gemm_kernel_at(filter->kernel);
  return filter->groups * tv_gemm_packed_bytes(kernel, padded_depth(filter, kernel), filter->columns);
}

// One panel, and its place in the filter.
typedef struct panel_job {
  const tv_gemm_kernel *kernel;
  tv_int8_panel panel;
  int64_t steps;
  int64_t columns;
  int64_t source_offset;
  uint8_t flip;
} panel_job;

static panel_job find_panel(const tv_int8_filter *filter, const void *packed, int64_t index) {
  const tv_gemm_kernel *kernel = tv_gemm_kernel_at(filter->kernel);
  const int64_t depth = padded_depth(filter, kernel);
  const int64_t panels = tv_max(tv_gemm_panel_count(kernel, filter->columns), 1);
  const tv_span columns = tv_gemm_panel_columns(kernel, filter->columns, index % panels);
  const int64_t offset = index / panels * tv_gemm_packed_bytes(kernel, depth, filter->columns) +
                         tv_gemm_packed_bytes(kernel, depth, columns.first);
  const int64_t steps = depth / kernel->step;
  return (panel_job){
      .kernel = kernel,
      .panel = tv_int8_panel_at(kernel, (const char *)packed + offset, steps, tv_span_length(columns)),
      .steps = steps,
      .columns = tv_span_length(columns),
      .source_offset = (index / panels * filter->columns + columns.first) * filter->column_stride,
      .flip = filter->is_unsigned ? 0x80 : 0};
}

// Both copy some weights as signed bytes. This one adds each to a sum of its own, and the next adds them up.
static void gather_row(const uint8_t *restrict source, int64_t count, uint8_t flip, int8_t *restrict target,
                       uint32_t *restrict sums) {
  for (; count >= CHUNK; count -= CHUNK, source += CHUNK, target += CHUNK, sums += CHUNK) {
    for (int i = 0; i < CHUNK; i++) {
      target[i] = (int8_t)(source[i] ^ flip);
      sums[i] += (uint32_t)target[i];
    }
  }
  for (int64_t i = 0; i < count; i++) {
    target[i] = (int8_t)(source[i] ^ flip);
    sums[i] += (uint32_t)target[i];
  }
}

static uint32_t gather_column(const uint8_t *restrict source, int64_t stride, int64_t count, uint8_t flip,
                              int8_t *restrict target) {
  uint32_t sum = 0;
  for (; stride == 1 && count >= CHUNK; count -= CHUNK, source += CHUNK, target += CHUNK) {
    uint32_t raised = 0;
    for (int i = 0; i < CHUNK; i++) {
      target[i] = (int8_t)(source[i] ^ flip);
      raised += (uint8_t)(source[i] ^ flip ^ 0x80);
    }
    sum += raised - 0x80 * CHUNK;
  }
  for (int64_t i = 0; i < count; i++) {
    target[i] = (int8_t)(source[i * stride] ^ flip);
    sum += (uint32_t)target[i];
  }
  return sum;
}

// Some rows of the segment whose first tap is at `source`.
static void pack_rows(const tv_int8_filter *filter, const panel_job *job, const uint8_t *source, tv_span rows,
                      int8_t *target) {
  _Alignas(TV_ALIGNMENT) int8_t gathered[GATHERED_ROWS * TV_GEMM_MAX_COLUMNS];
  uint32_t *sums = (uint32_t *)job->panel.sums;
  const bool by_rows = filter->column_stride == 1;
  for (int64_t row = rows.first, count = 0; row < rows.end; row += count) {
    const int64_t input = row % filter->inputs;
    const uint8_t *first = source + input * filter->input_stride + row / filter->inputs;
    count = tv_min(rows.end - row, filter->inputs - input);
    for (int64_t i = 0; by_rows && i < count; i++) {
      gather_row(first + i * filter->input_stride, job->columns, job->flip,
                 gathered + (row - rows.first + i) * job->columns, sums);
    }
    for (int64_t column = 0; !by_rows && column < job->columns; column++) {
      sums[column] += gather_column(first + column * filter->column_stride, filter->input_stride, count,
                                    job->flip, gathered + column * GATHERED_ROWS + (row - rows.first));
    }
  }
  job->kernel->pack_b(&(tv_gemm_piece){.source = gathered,
                                       .row_stride = by_rows ? job->columns : 1,
                                       .column_stride = by_rows ? 1 : GATHERED_ROWS,
                                       .rows = tv_span_length(rows),
                                       .columns = job->columns,
                                       .target = target,
                                       .target_stride = job->panel.width});
}

static void pack_panel(const tv_int8_filter *filter, const panel_job *job, const uint8_t *source) {
  const tv_int8_panel panel = job->panel;
  const int64_t length = filter->segment_taps * filter->inputs;
  memset(panel.sums, 0, (size_t)(panel.weights - (int8_t *)panel.sums));
  int8_t *segment = panel.weights;
  for (int64_t tap = 0; tap < filter->taps; tap += filter->segment_taps) {
    for (int64_t row = 0; row < length; row += GATHERED_ROWS) {
      pack_rows(filter, job, source + job->source_offset + tap,
                (tv_span){row, tv_min(row + GATHERED_ROWS, length)}, segment + row * panel.width);
    }
    segment += padded_segment(filter, job->kernel) * panel.width;
  }
  if (job->kernel->mark != NULL) {
    const int64_t segments = filter->taps / filter->segment_taps;
    job->kernel->mark(panel.weights, segments, job->steps / segments,
                      panel.width * job->kernel->step / TV_GEMM_INT8_STEP, panel.marks);
  }
}

void tv_int8_filter_pack(const tv_int8_filter *filter, const uint8_t *source, tv_span panels, void *packed) {
  for (int64_t index = panels.first; index < panels.end; index++) {
    const panel_job job = find_panel(filter, packed, index);
    pack_panel(filter, &job, source);
  }
}

static void unpack_panel(const tv_int8_filter *filter, const panel_job *job, uint8_t *source) {
  const int64_t step = job->kernel->step;
  for (int64_t tap = 0; tap < filter->taps; tap++) {
    int64_t row = tap / filter->segment_taps * padded_segment(filter, job->kernel) +
                  tap % filter->segment_taps * filter->inputs;
    for (int64_t input = 0; input < filter->inputs; input++, row++) {
      const int8_t *weights = job->panel.weights + row / step * step * job->panel.width + row % step;
      uint8_t *target = source + job->source_offset + input * filter->input_stride + tap;
      for (int64_t column = 0; column < job->columns; column++) {
        target[column * filter->column_stride] = (uint8_t)weights[column * step] ^ job->flip;
      }
    }
  }
}

void tv_int8_filter_unpack(const tv_int8_filter *filter, const void *packed, uint8_t *source) {
  for (int64_t index = 0; index < tv_int8_filter_panels(filter); index++) {
    const panel_job job = find_panel(filter, packed, index);
    unpack_panel(filter, &job, source);
  }
}
