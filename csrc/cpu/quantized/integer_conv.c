#include "cpu/quantized/integer_conv.h"

#include <string.h>

#include "base/memory.h"
#include "cpu/micro/activation.h"
#include "cpu/quantized/quantize.h"
#include "cpu/simd/compiler.h"

enum {
  TASKS_PER_THREAD = 4,           // So that a thread that is held up can be helped.
  MIN_TASK_MULTIPLIES = 1 << 20,  // A few microseconds, against the cost of handing out a task.
  OUTPUT_COST = 32,               // Rescaling a sum, in multiplies.
  DEPTHWISE_TAP_COST = 8,
  STREAM_ROWS = 8,         // Reading a weight from memory takes about as long as this many multiplies.
  LEAST_BAND_PIXELS = 96,  // Every band pays again for each panel's terms.
  ROW_UNIT = 12,           // Whole tiles on every instruction set.
};

typedef struct conv_job {
  const tv_integer_conv *conv;
  const tv_integer_operands *operands;
  const tv_dot *dot;
  const tv_micro *micro;
  int32_t x_zero_point;  // Of the bytes as they are read: unsigned.
  bool asymmetric;       // Some weight's zero point is not 0, so the rows' sums are needed.
  // Whether sums become bytes at once. Otherwise they go through floats, for an activation or a residual.
  bool straight_to_bytes;
  tv_rescale rescale;  // Without its pointers and sizes.
  int64_t bands;
  int64_t panel_parts;
} conv_job;

// What differs between the columns of a panel.
typedef struct column_terms {
  _Alignas(TV_ALIGNMENT) int32_t starts[TV_DOT_COLUMNS];
  int32_t zero_points[TV_DOT_COLUMNS];
  float scales[TV_DOT_COLUMNS];
  float shifts[TV_DOT_COLUMNS];
} column_terms;

static int32_t weight_zero_point(const conv_job *job, int64_t output) {
  const tv_integer_operands *operands = job->operands;
  const uint8_t stored =
      operands->w_zero_points != NULL ? operands->w_zero_points[output * operands->w_zero_point_stride] : 0;
  return (job->conv->filter.is_unsigned ? stored : stored ^ 0x80) - 0x80;
}

// With x and w as they are stored, the sum over the depth of (x - xz)(w - wz) is
//   sum of x w  -  xz * (sum of w - depth * wz)  -  wz * sum of x
// The middle term is where a column starts from. Loops of a constant length become vector code.
static void find_terms(const conv_job *job, const uint8_t *panel, int64_t output, int64_t columns,
                       column_terms *terms) {
  const tv_integer_operands *operands = job->operands;
  const tv_integer_filter *filter = &job->conv->filter;
  const uint32_t *weight_sums = (const uint32_t *)panel;
  const uint32_t x_zero_point = (uint32_t)(job->x_zero_point - (filter->depthwise ? 0 : job->dot->a_offset));
  const uint32_t per_zero_point = (uint32_t)job->x_zero_point * (uint32_t)(filter->taps * filter->inputs);
  for (int64_t column = 0; column < columns; column++) {
    terms->starts[column] = (int32_t)(0 - x_zero_point * weight_sums[column]);
  }
  for (int64_t column = 0; job->asymmetric && column < columns; column++) {
    terms->zero_points[column] = weight_zero_point(job, output + column);
    terms->starts[column] =
        (int32_t)((uint32_t)terms->starts[column] + per_zero_point * (uint32_t)terms->zero_points[column]);
  }
  for (int64_t column = 0; operands->bias != NULL && column < columns; column++) {
    terms->starts[column] =
        (int32_t)((uint32_t)terms->starts[column] + (uint32_t)operands->bias[output + column]);
  }
  if (operands->w_scales == NULL) {
    return;
  }
  if (operands->w_scale_stride != 0) {
    memcpy(terms->scales, operands->w_scales + output, (size_t)columns * sizeof(float));
  }
  if (operands->shifts != NULL) {
    memcpy(terms->shifts, operands->shifts + output, (size_t)columns * sizeof(float));
  }
  const float x_scale = operands->x_scale;
  const float unit = !job->straight_to_bytes      ? 1
                     : operands->residual != NULL ? operands->sum_scale
                                                  : operands->y_scale;
  enum { CHUNK = 16 };
  for (int64_t first = 0; first < columns; first += CHUNK) {
    float *scales = terms->scales + first;
    float *shifts = terms->shifts + first;
    for (int i = 0; operands->w_scale_stride == 0 && i < CHUNK; i++) {
      scales[i] = operands->w_scales[0];
    }
    for (int i = 0; i < CHUNK; i++) {
      scales[i] = x_scale * scales[i] / unit;
    }
    for (int i = 0; operands->shifts != NULL && i < CHUNK; i++) {
      shifts[i] /= unit;
    }
  }
}

// Turns a block of sums into results, the first of which is element `offset` of the output.
static void finish_block(const conv_job *job, const tv_dot_block *block, const column_terms *terms,
                         int64_t offset) {
  const tv_integer_operands *operands = job->operands;
  const int64_t stride = job->conv->filter.groups * job->conv->filter.outputs;
  if (operands->w_scales == NULL) {
    for (int64_t row = 0; row < block->row_count; row++) {
      memcpy((int32_t *)operands->y + offset + row * stride, block->sums + row * TV_DOT_COLUMNS,
             (size_t)block->columns * sizeof(int32_t));
    }
    return;
  }
  tv_rescale rescale = job->rescale;
  rescale.sums = block->sums;
  rescale.rows = block->row_count;
  rescale.columns = block->columns;
  rescale.scales = terms->scales;
  rescale.shifts = terms->shifts;
  rescale.y_stride = rescale.residual_stride = stride;
  if (job->straight_to_bytes) {
    rescale.y = (uint8_t *)operands->y + offset;
    rescale.residual = operands->residual != NULL ? (const uint8_t *)operands->residual + offset : NULL;
    job->micro->quantize->to_bytes(&rescale);
    return;
  }
  _Alignas(TV_ALIGNMENT) float reals[TV_DOT_ROWS * TV_DOT_COLUMNS];
  const bool quantizes = operands->y_dtype != TV_FLOAT32;
  rescale.y = quantizes ? reals : (float *)operands->y + offset;
  rescale.y_stride = quantizes ? TV_DOT_COLUMNS : stride;
  rescale.residual = operands->residual != NULL ? (const float *)operands->residual + offset : NULL;
  job->micro->quantize->to_floats(&rescale);
  if (!tv_epilogue_is_none(&operands->epilogue)) {
    job->micro->activation->epilogue(&operands->epilogue, rescale.y, rescale.rows, rescale.columns,
                                     rescale.y_stride);
  }
  for (int64_t row = 0; quantizes && row < rescale.rows; row++) {
    job->micro->quantize->quantize(reals + row * TV_DOT_COLUMNS, rescale.columns, operands->y_scale,
                                   &rescale.range, (uint8_t *)operands->y + offset + row * stride);
  }
}

typedef struct band {
  const uint8_t *x;
  int64_t first_pixel;  // Of the whole output.
  int64_t pixels;
  int32_t *row_sums;
  int64_t summed_group;  // Whose sums those are.
  int16_t *wide;         // Room for `x` in 16 bits.
  bool widened;
} band;

// They are small, but have long left the cache.
static void prefetch_terms(const tv_integer_operands *operands, int64_t output) {
  const void *vectors[] = {operands->bias, operands->shifts,
                           operands->w_scale_stride != 0 ? operands->w_scales : NULL};
  for (size_t index = 0; index < TV_COUNT_OF(vectors); index++) {
    for (size_t byte = 0; vectors[index] != NULL && byte < TV_DOT_COLUMNS * sizeof(float);
         byte += TV_ALIGNMENT) {
      tv_prefetch((uintptr_t)vectors[index] + (size_t)output * sizeof(float) + byte);
    }
  }
}

static void run_panel(const conv_job *job, band *part, int64_t index, bool more_follow, column_terms *terms) {
  const tv_integer_conv *conv = job->conv;
  const tv_integer_filter *filter = &conv->filter;
  const uint8_t *panel = (const uint8_t *)job->operands->packed + index * filter->panel_bytes;
  const int64_t group = index / filter->panels;
  const int64_t column = index % filter->panels * filter->width;
  const int64_t output = group * filter->outputs + column;
  _Alignas(TV_ALIGNMENT) int32_t sums[TV_DOT_ROWS * TV_DOT_COLUMNS];
  tv_dot_block block = {.a = part->x + (filter->depthwise ? column : group * filter->inputs),
                        .rows = conv->pixels,
                        .row_count = part->pixels,
                        .segments = conv->segments,
                        .segment_count = filter->taps / filter->segment_taps,
                        .segment_length = filter->segment_taps * filter->inputs,
                        .b = panel + filter->weights_offset,
                        .b_width = filter->width,
                        .columns = tv_min(filter->width, filter->outputs - column),
                        .large_steps = panel + filter->marks_offset,
                        .starts = terms->starts,
                        .sums = sums};
  find_terms(job, panel, output, block.columns, terms);
  prefetch_terms(job->operands, output + block.columns);
  const bool corrects = job->asymmetric && !filter->depthwise;
  if (corrects && part->summed_group != group) {
    job->dot->sum_rows(&block, part->row_sums);
    part->summed_group = group;
  }
  const bool wide = block.large_steps[filter->steps];
  if (wide && !part->widened) {
    job->dot->wide->widen(part->x, tv_integer_conv_reach(conv, part->pixels), part->wide);
    part->widened = true;
  }
  for (int64_t first = 0; first < part->pixels; first += TV_DOT_ROWS) {
    block.rows = conv->pixels + first;
    block.row_count = tv_min(TV_DOT_ROWS, part->pixels - first);
    block.prefetch = (uintptr_t)(first == 0 && more_follow ? panel + filter->panel_bytes : panel);
    if (filter->steps == 0) {
      for (int64_t row = 0; row < block.row_count; row++) {
        memcpy(sums + row * TV_DOT_COLUMNS, terms->starts, sizeof terms->starts);
      }
    } else if (filter->depthwise) {
      job->dot->depthwise(&block, terms->zero_points);
    } else if (wide) {
      job->dot->wide->multiply(&block, part->wide + (block.a - part->x));
    } else {
      job->dot->multiply(&block);
    }
    if (corrects) {
      job->dot->subtract_outer(&block, part->row_sums + first, terms->zero_points);
    }
    finish_block(job, &block, terms, (part->first_pixel + first) * filter->groups * filter->outputs + output);
  }
}

static int64_t band_unit(const tv_integer_conv *conv) {
  return conv->row_pixels == 1 && conv->band_rows >= ROW_UNIT ? ROW_UNIT : 1;
}

static void run_task(void *context, int64_t task, int worker) {
  const conv_job *job = context;
  const tv_integer_conv *conv = job->conv;
  const tv_window_axis *axis = &conv->window.axes[0];
  const int64_t sample = task / job->panel_parts / job->bands;
  const int64_t panel_count = conv->filter.groups * conv->filter.panels;
  const tv_span rows =
      tv_span_part(axis->output, band_unit(conv), job->bands, task / job->panel_parts % job->bands);
  const tv_span panels = tv_span_part(panel_count, 1, job->panel_parts, task % job->panel_parts);
  char *scratch = job->operands->scratch + (size_t)worker * job->operands->scratch_stride;
  band part = {.x = job->operands->x + sample * conv->sample_stride,
               .first_pixel = (sample * axis->output + rows.first) * conv->row_pixels,
               .pixels = (rows.end - rows.first) * conv->row_pixels,
               .row_sums = (int32_t *)scratch,
               .summed_group = -1,
               .wide = (int16_t *)(scratch + conv->wide_offset)};
  if (conv->staged) {
    uint8_t *staged = (uint8_t *)scratch + tv_round_up(part.pixels * (int64_t)sizeof(int32_t), TV_ALIGNMENT);
    const int64_t width = conv->filter.width;
    const tv_span own = {panels.first * width, tv_min(panels.end * width, conv->channels)};
    tv_integer_conv_stage(conv, part.x, (uint8_t)job->x_zero_point, rows,
                          conv->filter.depthwise ? own : (tv_span){0, conv->channels}, staged);
    part.x = staged;
  } else {
    part.x += rows.first * axis->stride * conv->strides[0];
  }
  column_terms terms = {0};
  tv_pace pace = {.team = job->operands->team};
  const int64_t panel_cost =
      (rows.end - rows.first) * conv->row_pixels * conv->filter.taps * tv_max(conv->filter.inputs, 1);
  for (int64_t panel = panels.first; panel < panels.end && !tv_pace_stops(&pace, panel_cost); panel++) {
    run_panel(job, &part, panel, panel + 1 < panel_count, &terms);
  }
}

// The most parts, up to `limit`, that the threads can share equally.
static int64_t even_parts(int64_t limit, int threads) {
  return limit > threads ? limit / threads * threads : tv_max(limit, 1);
}

// Every task reads the whole of the operand that is not cut, so the larger one is cut first.
static void choose_split(conv_job *job, int threads) {
  const tv_integer_conv *conv = job->conv;
  const tv_integer_filter *filter = &conv->filter;
  const int64_t units = tv_divide_up(conv->window.axes[0].output, band_unit(conv));
  const int64_t least_bands = tv_divide_up(units, conv->band_rows / band_unit(conv));
  const int64_t panels = filter->groups * filter->panels;
  const double pixels = (double)(conv->samples * conv->window.axes[0].output * conv->row_pixels);
  const double outputs = (double)(filter->groups * filter->outputs);
  const double depth = (double)(filter->taps * (filter->depthwise ? DEPTHWISE_TAP_COST : filter->inputs));
  const double multiplies = fmax(pixels, STREAM_ROWS) * outputs * (depth + OUTPUT_COST);
  const int64_t wanted =
      (int64_t)fmin(multiplies / MIN_TASK_MULTIPLIES, threads > 1 ? threads * TASKS_PER_THREAD : 1);
  const int64_t tasks = tv_max(even_parts(wanted, threads) / conv->samples, 1);
  const int64_t worthwhile =
      tv_clamp(conv->window.axes[0].output * conv->row_pixels / LEAST_BAND_PIXELS, 1, units);
  if (worthwhile > 1 && pixels * ((double)conv->channels + outputs) > outputs * depth) {
    job->bands = tv_max(even_parts(tv_min(tasks, worthwhile), threads), least_bands);
    job->panel_parts = tv_clamp(tasks / job->bands, 1, panels);
  } else {
    job->panel_parts = even_parts(tv_min(tasks, panels), threads);
    job->bands = tv_clamp(tasks / job->panel_parts, least_bands, units);
  }
}

// A clamp costs nothing once it is part of the saturation.
static void settle_rescale(conv_job *job) {
  const tv_integer_operands *operands = job->operands;
  if (operands->y_dtype != TV_UINT8 && operands->y_dtype != TV_INT8) {
    return;
  }
  const tv_byte_range whole = tv_quantized_range(operands->y_dtype, operands->y_zero_point);
  const float residual_scale = operands->residual_scale / operands->y_scale;
  float low = 0;
  float high = 0;
  job->straight_to_bytes =
      tv_epilogue_as_clamp(&operands->epilogue, &low, &high) && operands->residual_dtype != TV_FLOAT32;
  job->rescale = (tv_rescale){.range = whole,
                              .sum_low = operands->sum_low,
                              .sum_high = operands->sum_high,
                              .sum_scale = operands->sum_scale / operands->y_scale,
                              .residual_scale = residual_scale,
                              .residual_shift = -operands->residual_zero_point * residual_scale};
  if (job->straight_to_bytes && !tv_epilogue_is_none(&operands->epilogue)) {
    job->rescale.range.low = fminf(fmaxf(low / operands->y_scale, whole.low), whole.high);
    job->rescale.range.high = fminf(fmaxf(high / operands->y_scale, whole.low), whole.high);
  }
}

void tv_integer_conv_run(const tv_integer_conv *conv, const tv_integer_operands *operands) {
  conv_job job = {.conv = conv,
                  .operands = operands,
                  .dot = tv_dot_get(),
                  .micro = tv_micro_get(),
                  .x_zero_point = operands->x_zero_point + (conv->x_is_signed ? 0x80 : 0)};
  const int64_t zero_points =
      operands->w_zero_point_stride != 0 ? conv->filter.groups * conv->filter.outputs : 1;
  for (int64_t output = 0; output < zero_points && !job.asymmetric; output++) {
    job.asymmetric = weight_zero_point(&job, output) != 0;
  }
  settle_rescale(&job);
  choose_split(&job, tv_team_size(operands->team));
  tv_parallel_for(operands->team, conv->samples * job.bands * job.panel_parts, run_task, &job);
}
