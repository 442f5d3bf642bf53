// Shares an integer convolution among threads, in bands and panels.
#include "cpu/quantized/integer_conv.h"

#include "cpu/quantized/integer_depthwise.h"

enum { DEPTHWISE_TAP_COST = 8 };  // In multiplies of a product.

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

static void run_task(void *context, int64_t task, int worker) {
  const conv_job *job = context;
  const tv_integer_conv *conv = job->conv;
  const tv_window_axis *axis = &conv->window.axes[0];
  const int64_t sample = task / job->panel_parts / job->bands;
  const tv_span rows =
      tv_span_part(axis->output, job->band_unit, job->bands, task / job->panel_parts % job->bands);
  const tv_span panels = tv_span_part(conv->panels, 1, job->panel_parts, task % job->panel_parts);
  const tv_span columns = {first_column(conv, panels.first), first_column(conv, panels.end)};
  const int64_t first_pixel = (sample * axis->output + rows.first) * conv->row_pixels;
  const uint8_t *x = (const uint8_t *)job->gemm->a.data + sample * conv->sample_stride;
  char *scratch = job->gemm->scratch + (size_t)worker * job->gemm->scratch_stride;

  tv_gemm band = *job->gemm;
  band.rows = tv_span_length(rows) * conv->row_pixels;
  band.c = tv_rows_from(band.c, first_pixel, 0);
  band.residual = tv_rows_from(band.residual, first_pixel, 0);
  band.scratch = scratch + conv->staged_bytes;
  if (conv->staged) {
    tv_integer_conv_stage(conv, x, (uint8_t)band.quantization->a_zero_point, rows,
                          conv->depthwise ? columns : (tv_span){0, conv->channels}, (uint8_t *)scratch);
    band.a.data = scratch;
  } else {
    band.a.data = x + rows.first * axis->stride * conv->strides[0];
  }
  if (conv->depthwise) {
    tv_integer_depthwise_run(&band, columns);
  } else {
    tv_gemm_run_part(&band, (tv_span){0, band.rows}, columns);
  }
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
  tv_gemm_quantization as_staged = *gemm->quantization;
  as_staged.a_zero_point += conv->x_is_signed ? 0x80 : 0;
  tv_gemm whole = *gemm;
  whole.quantization = &as_staged;
  conv_job job = {.conv = conv, .gemm = &whole};
  choose_split(&job, tv_team_size(gemm->team));
  tv_parallel_for(gemm->team, conv->samples * job.bands * job.panel_parts, run_task, &job);
}
