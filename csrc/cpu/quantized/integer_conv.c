// Shares an integer convolution among threads, in bands and panels.
#include "cpu/quantized/integer_conv.h"

#include "cpu/quantized/integer_depthwise.h"

enum { DEPTHWISE_TAP_COST = 2 };  // In multiplies of a product.

typedef struct conv_job {
  const tv_integer_conv *conv;
  const tv_gemm *gemm;
  int64_t band_unit;
  int64_t bands;
  int64_t panel_parts;
} conv_job;

static int64_t first_column(const tv_integer_conv *conv, int64_t panel) {
  const int64_t in_group = conv->panels / conv->filter.groups;
  return panel / in_group * conv->filter.columns + panel % in_group * conv->panel_width;
}

// Of the band's first line and its last.
static void find_margins(const tv_integer_conv *conv, tv_span rows, int64_t segments,
                         tv_gemm_margin *margins) {
  const tv_window_axis *axis = &conv->window.axes[0];
  for (int side = 0; side < 2 && conv->window.rank > 1; side++) {
    const tv_window_taps taps = tv_window_taps_at(axis, side == 0 ? rows.first : rows.end - 1);
    const int64_t outside = side == 0 ? taps.first : axis->kernel - taps.first - taps.count;
    margins[side] = (tv_gemm_margin){taps.count > 0 && outside > 0 ? conv->row_pixels : 0,
                                     outside * (segments / axis->kernel)};
  }
}

void tv_integer_conv_run_band(const tv_integer_conv *conv, tv_gemm gemm, const tv_integer_band *band) {
  tv_gemm_quantization as_staged = *gemm.quantization;
  as_staged.a_zero_point += conv->x_is_signed ? 0x80 : 0;
  gemm.quantization = &as_staged;
  if (conv->depthwise) {
    tv_integer_depthwise_run(conv, &gemm, band);
    return;
  }
  uint8_t *staged = (uint8_t *)gemm.scratch;
  gemm.scratch += conv->staged_bytes;
  tv_integer_band part = *band;
  for (; part.rows.first < band->rows.end; part.rows.first = part.rows.end) {
    part.rows.end = tv_min(part.rows.first + conv->band_rows, band->rows.end);
    if (conv->staged) {
      tv_integer_conv_stage(conv, &part, (uint8_t)as_staged.a_zero_point, staged);
      find_margins(conv, part.rows, gemm.segment_count, as_staged.margins);
      gemm.a.data = staged;
    } else {
      gemm.a.data =
          band->x + (part.rows.first * conv->window.axes[0].stride - band->first_input) * conv->strides[0];
    }
    gemm.rows = tv_span_length(part.rows) * conv->row_pixels;
    tv_gemm_run_part(&gemm, (tv_span){0, gemm.rows}, band->columns);
    gemm.c = tv_rows_from(gemm.c, gemm.rows, 0);
    gemm.residual = tv_rows_from(gemm.residual, gemm.rows, 0);
  }
}

static void run_task(void *context, int64_t task, int worker) {
  const conv_job *job = context;
  const tv_integer_conv *conv = job->conv;
  const tv_window_axis *axis = &conv->window.axes[0];
  const int64_t sample = task / job->panel_parts / job->bands;
  const tv_span panels = tv_span_part(conv->panels, 1, job->panel_parts, task % job->panel_parts);
  tv_integer_band band = {
      .rows = tv_span_part(axis->output, job->band_unit, job->bands, task / job->panel_parts % job->bands),
      .columns = {first_column(conv, panels.first), first_column(conv, panels.end)},
      .x = (const uint8_t *)job->gemm->a.data + sample * conv->sample_stride,
      .pixel_stride = conv->channels};
  band.x += conv->depthwise ? band.columns.first : 0;
  const int64_t first_pixel = (sample * axis->output + band.rows.first) * conv->row_pixels;
  tv_gemm gemm = *job->gemm;
  gemm.c = tv_rows_from(gemm.c, first_pixel, 0);
  gemm.residual = tv_rows_from(gemm.residual, first_pixel, 0);
  gemm.scratch += (size_t)worker * gemm.scratch_stride;
  tv_integer_conv_run_band(conv, gemm, &band);
}

// The most parts, up to `limit`, that the threads can share equally.
static int64_t even_parts(int64_t limit, int threads) {
  return limit > threads ? limit / threads * threads : tv_max(limit, 1);
}

// Every task reads the whole of the operand that is not cut, so the larger one is cut first.
static void choose_split(conv_job *job, int threads) {
  const tv_integer_conv *conv = job->conv;
  const tv_gemm *gemm = job->gemm;
  const int64_t whole_tiles = tv_gemm_row_unit(gemm->kernel);
  job->band_unit = conv->row_pixels == 1 && conv->band_rows >= whole_tiles ? whole_tiles : 1;
  const int64_t units = tv_divide_up(conv->window.axes[0].output, job->band_unit);
  const int64_t least_bands = tv_divide_up(units, conv->band_rows / job->band_unit);
  const int64_t sample_pixels = conv->window.axes[0].output * conv->row_pixels;
  const int64_t pixels = conv->samples * sample_pixels;
  const double outputs = (double)gemm->columns;
  const double depth = (double)gemm->depth * (conv->depthwise ? DEPTHWISE_TAP_COST : 1);
  const int64_t shares =
      tv_gemm_share_count(gemm->kernel, pixels, outputs * (depth + TV_GEMM_RESCALING_COST), threads);
  const int64_t tasks = tv_max(shares / conv->samples, 1);
  const int64_t worthwhile = tv_clamp(sample_pixels / TV_GEMM_LEAST_QUANTIZED_ROWS, 1, units);
  if (worthwhile > 1 && (double)pixels * ((double)conv->channels + outputs) > outputs * depth) {
    job->bands = tv_max(even_parts(tv_min(tasks, worthwhile), threads), least_bands);
    job->panel_parts = tv_clamp(tasks / job->bands, 1, conv->panels);
  } else {
    job->panel_parts = even_parts(tv_min(tasks, conv->panels), threads);
    job->bands = tv_clamp(tasks / job->panel_parts, least_bands, units);
  }
}

void tv_integer_conv_run(const tv_integer_conv *conv, const tv_gemm *gemm) {
  conv_job job = {.conv = conv, .gemm = gemm};
  choose_split(&job, tv_team_size(gemm->team));
  tv_parallel_for(gemm->team, conv->samples * job.bands * job.panel_parts, run_task, &job);
}
