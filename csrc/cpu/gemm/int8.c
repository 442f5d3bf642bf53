// Multiplies one block of a quantised product.
//
// Integer sums are exact, so the depth needs no passes, and the work around the multiplies is what counts.
// The columns go in stripes of one or a few panels, whose terms are worked out once. The kernel makes
// bytes of its sums in registers. For other results it makes a few rows of sums at a time, which become
// results while they are in the first-level cache.
#include <string.h>

#include "base/memory.h"
#include "cpu/gemm/block.h"
#include "cpu/gemm/int8_panels.h"
#include "cpu/gemm/requantize.h"
#include "cpu/simd/compiler.h"

enum {
  LEAST_LANES = 4,  // A copy of so many sums needs no call.
  MOST_STRIPE_PANELS = 8,
  STRIPES_PER_CACHE = 8,  // of the second-level cache, which also holds A and the results
};

typedef struct int8_job {
  const tv_gemm *gemm;
  const tv_gemm_view *b;
  tv_span rows;
  tv_rows a;          // from the first of those rows on
  tv_gemm_call call;  // what all calls have in common
  int64_t length;     // of a segment, without its padding
  int64_t steps;
  int64_t segment_count;
  const int64_t *segments;
  tv_span inner_rows;  // Those before and after them leave out the segments of a margin.

  int64_t summed_group;  // whose sums these are
  uint32_t *row_sums;

  tv_requantizer requantizer;
} int8_job;

// A panel, or as much of it as is wanted.
typedef struct stripe_panel {
  const int8_t *weights;
  const uint8_t *marks;
  int64_t width;
  int columns;
} stripe_panel;

typedef struct stripe {
  tv_span columns;
  int64_t group;
  int count;
  stripe_panel panels[MOST_STRIPE_PANELS];
  int32_t weight_sums[TV_SUM_COLUMNS];
  // What follows it in memory, and so in use, and is fetched bit by bit meanwhile.
  uintptr_t next;
  int64_t next_bytes_per_row;  // during each panel
} stripe;

static void sum_rows(int8_job *job, int64_t group) {
  const uint8_t *a = (const uint8_t *)job->a.data + group * job->gemm->group_stride;
  for (int64_t row = 0; row < tv_span_length(job->rows); row++) {
    job->row_sums[row] = job->requantizer.micro->quantize->sum_bytes(
        a + tv_row_map_at(job->a.map, row), job->segments, job->segment_count, job->length);
  }
  job->summed_group = group;
}

// Narrow panels go together, so that a row's results fill a cache line, and its bytes of A are used again.
static int64_t stripe_panels(const int8_job *job) {
  const tv_gemm_kernel *kernel = job->gemm->kernel;
  const int64_t panel_bytes = tv_max(job->steps, 1) * kernel->step * kernel->panel_width;
  const int64_t fitting = (int64_t)tv_cpu_get()->l2_bytes / STRIPES_PER_CACHE / panel_bytes;
  int64_t panels =
      kernel->step > TV_GEMM_INT8_STEP ? 1 : tv_min(TV_SUM_COLUMNS / kernel->panel_width, MOST_STRIPE_PANELS);
  while (panels > 1 && panels > fitting) {
    panels /= 2;
  }
  return panels;
}

// The stripe that starts at the first of these columns. It lies within one group.
static void find_stripe(const int8_job *job, tv_span columns, int64_t most_panels, stripe *found) {
  const tv_gemm_kernel *kernel = job->gemm->kernel;
  const tv_span all = job->b->columns;
  const int64_t depth = job->steps * kernel->step;
  const int64_t group_columns = tv_span_length(all) / tv_max(job->gemm->groups, 1);
  found->group = (columns.first - all.first) / group_columns;
  const int64_t group_first = all.first + found->group * group_columns;
  const int64_t end = tv_min(columns.end, group_first + group_columns);
  int64_t skipped = (columns.first - group_first) % kernel->panel_width;
  const char *start =
      job->b->data + tv_gemm_packed_bytes(kernel, depth, columns.first - group_first - skipped);
  start += found->group > 0 ? found->group * tv_gemm_packed_bytes(kernel, depth, group_columns) : 0;
  const char *const first = start;
  int64_t column = columns.first;
  for (found->count = 0; found->count < most_panels && column < end; found->count++, skipped = 0) {
    const int64_t held = tv_min(kernel->panel_width, group_first + group_columns - (column - skipped));
    const int64_t wanted = tv_min(held - skipped, end - column);
    const tv_int8_panel panel = tv_int8_panel_at(kernel, start, job->steps, held);
    found->panels[found->count] = (stripe_panel){.weights = panel.weights + skipped * kernel->step,
                                                 .marks = panel.marks,
                                                 .width = panel.width,
                                                 .columns = (int)wanted};
    for (int64_t done = 0; done < wanted; done += LEAST_LANES) {
      memcpy(found->weight_sums + (column - columns.first) + done, panel.sums + skipped + done,
             LEAST_LANES * sizeof(int32_t));
    }
    column += wanted;
    start += panel.bytes;
  }
  found->columns = (tv_span){columns.first, column};
  found->next = (uintptr_t)start;
  found->next_bytes_per_row =
      tv_divide_up(start - first, tv_max(found->count * tv_span_length(job->rows), 1));
}

// Without `sums`, the kernel writes the results.
static void multiply_rows(int8_job *job, stripe *s, int64_t first, int32_t *sums) {
  const tv_gemm_kernel *kernel = job->gemm->kernel;
  const tv_row_map map = job->a.map;
  const int64_t offset = s->group * job->gemm->group_stride + (map.offsets != NULL ? 0 : first * map.stride);
  tv_gemm_call *call = &job->call;
  call->a = (const uint8_t *)job->a.data + offset;
  call->a_rows.offsets = map.offsets != NULL ? map.offsets + first : NULL;
  const tv_gemm_margin *margins = job->gemm->quantization->margins;
  const int64_t skipped = first < job->inner_rows.first ? margins[0].segments : 0;
  call->segments = job->segments + skipped;
  call->segment_count = job->segment_count - (first >= job->inner_rows.end ? margins[1].segments : skipped);
  int64_t column = 0;
  for (const stripe_panel *panel = s->panels; panel < s->panels + s->count; column += panel++->columns) {
    call->columns = panel->columns;
    call->b = panel->weights + skipped * call->segment_length * panel->width;
    call->b_stride = panel->width;
    call->marks = panel->marks;
    call->next_b = (const void *)s->next;  // NOLINT(performance-no-int-to-ptr): only prefetched
    call->next_bytes = call->rows * s->next_bytes_per_row;
    s->next += (uintptr_t)call->next_bytes;
    call->bias = job->requantizer.starts + column;
    call->c = sums != NULL ? sums + column : NULL;
    call->rescale =
        sums != NULL ? NULL : tv_requantizer_point(&job->requantizer, job->rows.first + first, column);
    kernel->multiply(call);
  }
}

static void run_stripe(int8_job *job, stripe *s) {
  _Alignas(TV_ALIGNMENT) int32_t sums[TV_SUM_ROWS * TV_SUM_COLUMNS];
  tv_requantizer *requantizer = &job->requantizer;
  const tv_gemm_kernel *kernel = job->gemm->kernel;
  const int64_t rows = tv_span_length(job->rows);
  const bool corrects = requantizer->asymmetric && job->steps > 0;
  const bool is_direct = tv_requantizer_is_direct(requantizer) && !corrects && job->steps > 0;
  const int64_t most_rows = is_direct && s->count == 1 ? rows : TV_SUM_ROWS - TV_SUM_ROWS % kernel->tile_rows;
  tv_requantizer_aim(requantizer, s->columns, s->weight_sums, kernel->a_offset);
  if (corrects && job->summed_group != s->group) {
    sum_rows(job, s->group);
  }
  for (int64_t first = 0; first < rows; first += job->call.rows) {
    const tv_span inner = job->inner_rows;
    const int64_t end = first < inner.first ? inner.first : first < inner.end ? inner.end : rows;
    const int64_t count = job->call.rows = tv_min(most_rows, end - first);
    if (is_direct) {
      multiply_rows(job, s, first, NULL);
      continue;
    }
    for (int64_t row = 0; job->steps == 0 && row < count; row++) {
      memcpy(sums + row * TV_SUM_COLUMNS, requantizer->starts, sizeof requantizer->starts);
    }
    if (job->steps > 0) {
      multiply_rows(job, s, first, sums);
    }
    if (corrects) {
      requantizer->micro->quantize->subtract_outer(sums, count, tv_span_length(s->columns),
                                                   job->row_sums + first, requantizer->zero_points);
    }
    tv_requantizer_deliver(requantizer, (tv_span){job->rows.first + first, job->rows.first + first + count},
                           sums);
  }
}

// Padding adds nothing to a sum if the kernel multiplies it as zeros. Only whole tiles leave it out.
static tv_span find_inner_rows(const tv_gemm *gemm, tv_span rows) {
  const tv_gemm_kernel *kernel = gemm->kernel;
  const tv_gemm_margin *margins = gemm->quantization->margins;
  const int64_t count = tv_span_length(rows);
  if (gemm->quantization->a_zero_point != kernel->a_offset || kernel->mark != NULL) {
    return (tv_span){0, count};
  }
  const int64_t first =
      tv_clamp(margins[0].rows - rows.first, 0, count) / kernel->tile_rows * kernel->tile_rows;
  const int64_t end =
      tv_round_up(tv_max(gemm->rows - margins[1].rows - rows.first, first), kernel->tile_rows);
  return (tv_span){first, margins[1].rows > 0 ? tv_min(end, count) : count};
}

static void multiply_part(const tv_gemm *gemm, const tv_gemm_view *b, tv_span rows, tv_span columns,
                          tv_pace *pace) {
  static const int64_t whole_row = 0;
  uint32_t row_sums[TV_GEMM_MAX_INT8_ROWS];
  const tv_gemm_kernel *kernel = gemm->kernel;
  const int64_t segments = gemm->segments != NULL ? gemm->segment_count : 1;
  const int64_t padded = tv_round_up(gemm->depth / segments, kernel->step);
  const tv_rows a = tv_gemm_take_a(gemm, rows, (tv_span){0, gemm->depth});
  int8_job job = {.gemm = gemm,
                  .b = b,
                  .rows = rows,
                  .a = a,
                  .call = {.kernel = kernel, .a_rows = a.map, .segment_length = padded},
                  .length = gemm->depth / segments,
                  .steps = segments * padded / kernel->step,
                  .segment_count = segments,
                  .segments = gemm->segments != NULL ? gemm->segments : &whole_row,
                  .inner_rows = find_inner_rows(gemm, rows),
                  .summed_group = -1,
                  .row_sums = row_sums};
  tv_requantizer_start(&job.requantizer, gemm, columns);
  const int64_t most_panels = stripe_panels(&job);
  const int64_t stripe_cost = tv_span_length(rows) * tv_max(gemm->depth, 1);
  stripe s = {.columns = {0, columns.first}};
  while (s.columns.end < columns.end && !tv_pace_stops(pace, stripe_cost)) {
    find_stripe(&job, (tv_span){s.columns.end, columns.end}, most_panels, &s);
    run_stripe(&job, &s);
  }
  tv_requantizer_finish(&job.requantizer, rows, (tv_span){columns.first, s.columns.end});
}

void tv_gemm_multiply_int8(const tv_gemm *gemm, const tv_gemm_view *b, tv_span rows, tv_span columns,
                           tv_pace *pace) {
  if (gemm->quantization->next == NULL) {
    multiply_part(gemm, b, rows, columns, pace);
    return;
  }
  for (tv_gemm part = *gemm; columns.first < columns.end; part.quantization = part.quantization->next) {
    const tv_gemm_quantization *q = part.quantization;
    const int64_t end = q->next != NULL ? tv_min(q->next_column, columns.end) : columns.end;
    if (columns.first < end) {
      multiply_part(&part, b, rows, (tv_span){columns.first, end}, pace);
      columns.first = end;
    }
  }
}
