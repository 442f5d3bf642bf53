// Takes bands of lines through the stages of a pass. chain.h has the design.
#include "cpu/kernels/chain.h"

#include <string.h>

typedef struct pass_job {
  const tv_chain *chain;
  const tv_chain_operands *operands;
  const tv_chain_pass *pass;
  tv_chain_grid grid;
  tv_pixels x;
  int64_t x_image_stride;
  tv_pixels y;
  float *line_sums;  // [image][line][channel], or NULL
} pass_job;

// Some lines of some channels of a stage's input or output, and where they are.
typedef struct held_lines {
  tv_pixels pixels;  // the first of the first line
  tv_span lines;
} held_lines;

typedef struct piece {
  const pass_job *job;
  const tv_micro *micro;
  int64_t image;
  tv_span channels;  // of the stages that are sliced
  char *scratch;
  held_lines held[TV_CHAIN_MAX_STAGES + 1];  // the pass's input, and then each stage's output
} piece;

static tv_pixels skip(tv_pixels pixels, int64_t elements) {
  pixels.data = tv_conv_advance(pixels.data, elements, pixels.dtype);
  return pixels;
}

static tv_pixels line_of(const held_lines *held, int64_t width, int64_t line) {
  return skip(held->pixels, (line - held->lines.first) * width * held->pixels.stride);
}

static tv_span channels_of(const piece *work, int index) {
  const tv_chain_pass *pass = work->job->pass;
  return index >= pass->first_sliced ? work->channels : (tv_span){0, pass->stages[index].outputs};
}

static void run_pointwise(const piece *work, const tv_stage *stage, tv_span lines, tv_span channels,
                          tv_pixels x, tv_pixels y) {
  const tv_gemm_format format = (tv_gemm_format)stage->convolver->filter.format;
  const int64_t packing = format == TV_GEMM_BFLOAT16_PAIRS ? 2 : 1;
  const int64_t first_pixel = (work->image * stage->down.output + lines.first) * stage->along.output;
  const void *residual = stage->has_residual ? work->job->operands->residual : NULL;
  const tv_gemm gemm = {.rows = (lines.end - lines.first) * stage->along.output,
                        .columns = stage->outputs,
                        .depth = stage->inputs / packing,
                        .a = x.data,
                        .a_rows = {x.stride / packing, NULL},
                        .format = format,
                        .b = stage->packed,
                        .c_dtype = y.dtype,
                        .c = y.data,
                        .c_first_column = channels.first,
                        .c_rows = {y.stride, NULL},
                        .bias = stage->bias,
                        .residual = tv_conv_advance(residual, first_pixel * stage->outputs, y.dtype),
                        .residual_rows = {stage->outputs, NULL},
                        .finish = &stage->finish};
  tv_gemm_run_columns(work->micro, &gemm, (tv_span){0, gemm.rows}, channels);
}

static void run_channelwise(const piece *work, const tv_stage *stage, tv_span lines, tv_span channels,
                            const held_lines *x, tv_pixels y) {
  const int64_t taps = stage->down.kernel * stage->along.kernel;
  tv_depthwise_block block = {.x = x->pixels.data,
                              .y = y.data,
                              .channels = channels.end - channels.first,
                              .down = tv_conv_axis_part(&stage->down, lines, x->lines.first),
                              .along = tv_conv_axis_part(&stage->along, (tv_span){0, stage->along.output}, 0),
                              .planes = 1,
                              .weights = tv_conv_advance(stage->packed, channels.first * taps, TV_FLOAT32),
                              .taps = taps,
                              .bias = tv_conv_advance(stage->bias, channels.first, TV_FLOAT32),
                              .finish = &stage->finish};
  block.along.x_stride = x->pixels.stride;
  block.along.y_stride = y.stride;
  block.down.x_stride = x->pixels.stride * stage->along.input;
  block.down.y_stride = y.stride * stage->along.output;
  const tv_micro_depthwise *depthwise = work->micro->depthwise;
  (stage->kind == TV_STAGE_DEPTHWISE ? depthwise->convolve : depthwise->largest)(&block);
}

static void run_stage(const piece *work, int index, tv_span lines) {
  const tv_stage *stage = &work->job->pass->stages[index];
  const held_lines *input = &work->held[index];
  const tv_span channels = channels_of(work, index);
  const int64_t pixels = (lines.end - lines.first) * stage->along.output;
  if (pixels <= 0) {
    return;
  }
  const tv_pixels y = line_of(&work->held[index + 1], stage->along.output, lines.first);
  if (stage->kind == TV_STAGE_CONVERT) {
    const tv_pixels x = line_of(input, stage->along.input, lines.first);
    const float *gate =
        stage->gated ? work->job->operands->gate + work->image * stage->inputs + channels.first : NULL;
    work->micro->pixels->convert(&x, gate, &y, pixels, channels.end - channels.first);
  } else if (stage->kind == TV_STAGE_POINTWISE) {
    run_pointwise(work, stage, lines, channels, line_of(input, stage->along.input, lines.first), y);
  } else if (stage->kind == TV_STAGE_DENSE) {
    tv_convolver_run_rows(stage->convolver, lines, y.dtype, y.stride,
                          &(tv_conv_operands){.x = input->pixels.data,
                                              .packed = stage->packed,
                                              .bias = stage->bias,
                                              .y = y.data,
                                              .finish = &stage->finish,
                                              .scratch = work->scratch});
  } else {
    run_channelwise(work, stage, lines, channels, input, y);
  }
  if (stage->rounds) {
    work->micro->pixels->round_to_float16(&y, pixels, channels.end - channels.first);
  }
}

// Makes a buffer hold `wanted`, of which it keeps what it has. Returns the lines that are left to compute.
static tv_span slide(held_lines *buffer, int64_t width, tv_span wanted) {
  if (wanted.first >= wanted.end) {
    return wanted;
  }
  const int64_t kept = tv_max(buffer->lines.end - wanted.first, 0);
  if (kept > 0 && wanted.first > buffer->lines.first) {
    memmove(buffer->pixels.data, line_of(buffer, width, wanted.first).data,
            (size_t)(kept * width * buffer->pixels.stride * tv_conv_element_bytes(buffer->pixels.dtype)));
  }
  buffer->lines = wanted;
  return (tv_span){wanted.first + kept, wanted.end};
}

static void run_band(piece *work, tv_span band) {
  const tv_chain_pass *pass = work->job->pass;
  tv_span lines[TV_CHAIN_MAX_STAGES];
  lines[pass->count - 1] = band;
  for (int index = pass->count - 1; index > 0; index--) {
    const tv_stage *stage = &pass->stages[index];
    lines[index - 1] = slide(&work->held[index], stage->along.input, tv_stage_reach(stage, lines[index]));
  }
  for (int index = 0; index < pass->count; index++) {
    run_stage(work, index, lines[index]);
  }
  const tv_stage *last = &pass->stages[pass->count - 1];
  for (int64_t line = band.first; line < band.end && work->job->line_sums != NULL; line++) {
    const tv_pixels y = line_of(&work->held[pass->count], last->along.output, line);
    work->micro->pixels->sum(&y, last->along.output, work->channels.end - work->channels.first,
                             work->job->line_sums + (work->image * last->down.output + line) * last->outputs +
                                 work->channels.first);
  }
}

static void finish_mean(const pass_job *job, int64_t image, tv_span channels) {
  const tv_micro *micro = job->chain->micro;
  const tv_stage *last = &job->pass->stages[job->pass->count - 1];
  const tv_pixels sums = {
      TV_FLOAT32, job->line_sums + image * last->down.output * last->outputs + channels.first, last->outputs};
  float *mean = job->operands->mean + image * last->outputs + channels.first;
  const tv_finish average = {.scale = 1 / (float)(last->down.output * last->along.output)};
  micro->pixels->sum(&sums, last->down.output, channels.end - channels.first, mean);
  micro->activation->finish(&average, mean, 1, channels.end - channels.first, 0);
}

static void place_lines(piece *work) {
  const pass_job *job = work->job;
  const tv_chain_pass *pass = job->pass;
  const tv_stage *last = &pass->stages[pass->count - 1];
  const int64_t first_input = pass->stages->kind == TV_STAGE_POINTWISE ? 0 : channels_of(work, 0).first;
  work->held[0].pixels = skip(job->x, work->image * job->x_image_stride + first_input);
  for (int index = 0; index < pass->count - 1; index++) {
    const tv_span channels = channels_of(work, index);
    work->held[index + 1].pixels =
        (tv_pixels){pass->stages[index].y_dtype, work->scratch + pass->buffers[index],
                    tv_round_up(channels.end - channels.first, work->micro->width)};
  }
  work->held[pass->count].pixels = skip(
      job->y, work->image * last->down.output * last->along.output * job->y.stride + work->channels.first);
}

static void run_task(void *context, int64_t task, int worker) {
  const pass_job *job = context;
  const tv_stage *last = &job->pass->stages[job->pass->count - 1];
  const int64_t slice = task / job->grid.line_parts;
  piece work = {
      .job = job,
      .micro = job->chain->micro,
      .image = slice / job->grid.channel_parts,
      .channels = tv_conv_channel_part(job->chain->micro, last->outputs, job->grid.channel_parts,
                                       slice % job->grid.channel_parts),
      .scratch = job->operands->worker_scratch + (size_t)worker * job->operands->worker_scratch_stride};
  place_lines(&work);
  const tv_span lines = tv_span_part(last->down.output, 1, job->grid.line_parts, task % job->grid.line_parts);
  const int64_t bands = tv_divide_up(lines.end - lines.first, job->pass->band);
  for (int64_t index = 0; index < bands; index++) {
    const tv_span band = tv_span_part(lines.end - lines.first, 1, bands, index);
    run_band(&work, (tv_span){lines.first + band.first, lines.first + band.end});
  }
  if (job->line_sums != NULL && job->grid.line_parts == 1) {
    finish_mean(job, work.image, work.channels);
  }
}

void tv_chain_run(const tv_chain *chain, const tv_chain_operands *operands) {
  tv_chain_grid grids[TV_CHAIN_MAX_STAGES];
  const tv_chain_schedule *schedule = tv_chain_choose(chain, tv_team_size(operands->team), grids);
  pass_job job = {.chain = chain,
                  .operands = operands,
                  .x = {schedule->passes->stages->x_dtype, (void *)operands->x, chain->x_pixel_stride},
                  .x_image_stride = chain->x_image_stride};
  for (int index = 0; index < schedule->count; index++) {
    job.pass = &schedule->passes[index];
    job.grid = grids[index];
    const tv_stage *last = &job.pass->stages[job.pass->count - 1];
    if (index + 1 < schedule->count) {
      job.y = (tv_pixels){last->y_dtype, operands->scratch + job.pass->y_offset,
                          tv_round_up(last->outputs, chain->micro->width)};
    } else {
      job.y = (tv_pixels){last->y_dtype, operands->y, last->outputs};
      job.line_sums = chain->has_mean ? (float *)(operands->scratch + chain->sums_offset) : NULL;
    }
    tv_parallel_for(operands->team, job.pass->images * job.grid.line_parts * job.grid.channel_parts, run_task,
                    &job);
    for (int64_t image = 0; image < chain->images && job.line_sums != NULL && job.grid.line_parts > 1;
         image++) {
      finish_mean(&job, image, (tv_span){0, last->outputs});
    }
    job.x = job.y;
    job.x_image_stride =
        job.pass->images * last->down.output * last->along.output / chain->images * job.y.stride;
  }
}
