// Takes bands of lines through the stages of a pass. chain.h has the design.
#include "cpu/conv/chain.h"

#include <float.h>
#include <string.h>

#include "cpu/gemm/rounded.h"

typedef struct pass_job {
  const tv_chain *chain;
  const tv_chain_operands *operands;
  const tv_chain_pass *pass;
  tv_chain_grid grid;
  tv_pixels x;
  int64_t x_image_stride;
  tv_pixels y;
  tv_pixels residual;  // of all images, unless the pass has a shortcut
  float *line_sums;    // [image][line][channel], or NULL
} pass_job;

// Some lines of some channels of a stage's input or output, and where they are.
typedef struct held_lines {
  tv_pixels pixels;  // the first of the first line
  tv_span lines;
} held_lines;

// What a thread has in hand. It lasts from task to task, so that one band can go on from the one before it.
typedef struct piece {
  const pass_job *job;
  const tv_micro *micro;
  int64_t image;
  tv_span channels;  // of the stages that are sliced
  char *scratch;
  bool gate_is_in_weights;
  const void *upcoming;  // the next band's input
  int64_t upcoming_bytes;
  held_lines held[TV_CHAIN_MAX_STAGES + 1];  // the pass's input, and then each stage's output
} piece;

_Static_assert(sizeof(piece) <= TV_CHAIN_NOTE_BYTES, "the note must hold a piece");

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

static tv_pixels find_residual(const piece *work, const tv_stage *stage, int64_t line) {
  const pass_job *job = work->job;
  if (!stage->has_residual) {
    return (tv_pixels){0};
  }
  if (job->pass->shortcut >= 0) {
    return line_of(&work->held[job->pass->shortcut + 1], stage->along.output, line);
  }
  return skip(job->residual,
              (work->image * stage->down.output + line) * stage->along.output * job->residual.stride);
}

static tv_rows rows_of(tv_pixels pixels) {
  return (tv_rows){pixels.dtype, pixels.data, {pixels.stride, NULL}};
}

// In the place of the gated weights, or else of some gated pixels.
static float *gated_copy(const piece *work) {
  return (float *)(work->scratch + TV_CHAIN_NOTE_BYTES);
}

// Puts the image's gate into a copy of the weights, unless one of them might overflow or underflow there.
static bool gate_weights(const piece *work, const tv_stage *stage) {
  const float *gate = work->job->operands->gate + work->image * stage->inputs;
  const tv_magnitudes factors = tv_find_magnitudes(gate, stage->inputs);
  if (!(factors.largest * stage->magnitudes.largest <= FLT_MAX) ||
      factors.least * stage->magnitudes.least < FLT_MIN) {
    return false;
  }
  const tv_gemm_kernel *kernel = stage->convolver->gemm_kernel;
  const int split_k = (int)stage->convolver->filter.split_k;
  for (int64_t index = 0; index < tv_gemm_panel_count(kernel, stage->outputs * split_k); index++) {
    const tv_span panel = tv_gemm_panel_columns(kernel, stage->outputs * split_k, index);
    const int64_t offset = panel.first * stage->inputs;
    work->micro->pixels->scale_panel(
        (const float *)stage->packed + offset, gate, split_k, stage->inputs / split_k,
        tv_gemm_padded_width(kernel, tv_span_length(panel)), gated_copy(work) + offset);
  }
  return true;
}

// Gates the pixels instead, as many at a time as there is room for.
static void multiply_gated_pixels(const piece *work, const tv_stage *stage, tv_gemm gemm, tv_span channels,
                                  tv_pixels x) {
  const tv_pixels gated = {TV_FLOAT32, gated_copy(work), stage->inputs};
  const float *gate = work->job->operands->gate + work->image * stage->inputs;
  gemm.a = rows_of(gated);
  gemm.upcoming_bytes = 0;
  for (int64_t left = gemm.rows; left > 0; left -= gemm.rows) {
    gemm.rows = tv_min(left, stage->outputs);
    work->micro->pixels->convert(&x, gate, &gated, gemm.rows, stage->inputs);
    tv_gemm_run_part(&gemm, (tv_span){0, gemm.rows}, channels);
    x = skip(x, gemm.rows * x.stride);
    gemm.c = tv_rows_from(gemm.c, gemm.rows, 0);
    gemm.residual = tv_rows_from(gemm.residual, gemm.rows, 0);
  }
}

static void run_pointwise(const piece *work, const tv_stage *stage, tv_span lines, tv_span channels,
                          tv_pixels x, tv_pixels y) {
  tv_gemm gemm = {
      .kernel = stage->convolver->gemm_kernel,
      .rows = (lines.end - lines.first) * stage->along.output,
      .columns = stage->outputs,
      .depth = stage->inputs,
      .a = rows_of(x),
      .b = tv_convolver_weights(stage->convolver,
                                stage->gated && work->gate_is_in_weights ? gated_copy(work) : stage->packed),
      .split_k = (int)stage->convolver->filter.split_k,
      .c = rows_of(y),
      .c_first_column = channels.first,
      .bias = stage->bias,
      .residual = rows_of(find_residual(work, stage, lines.first)),
      .epilogue = &stage->epilogue};
  if (stage == work->job->pass->fetcher) {
    gemm.upcoming = work->upcoming;
    gemm.upcoming_bytes = work->upcoming_bytes;
  }
  if (stage->gated && !work->gate_is_in_weights) {
    multiply_gated_pixels(work, stage, gemm, channels, x);
  } else {
    tv_gemm_run_part(&gemm, (tv_span){0, gemm.rows}, channels);
  }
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
                              .group_inputs = 1,
                              .group_outputs = 1,
                              .weights = tv_conv_advance(stage->packed, channels.first * taps, TV_FLOAT32),
                              .taps = taps,
                              .bias = tv_conv_advance(stage->bias, channels.first, TV_FLOAT32),
                              .epilogue = &stage->epilogue};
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
  if (stage->x_dtype == TV_UINT8) {
    const tv_chain_operands *operands = work->job->operands;
    operands->run_on_bytes(
        operands->context,
        &(tv_stage_part){stage, lines, channels, input->pixels, input->lines.first, y,
                         find_residual(work, stage, lines.first), work->scratch + TV_CHAIN_NOTE_BYTES});
  } else if (stage->kind == TV_STAGE_CONVERT) {
    const tv_pixels x = line_of(input, stage->along.input, lines.first);
    const float *gate =
        stage->gated ? work->job->operands->gate + work->image * stage->inputs + channels.first : NULL;
    work->micro->pixels->convert(&x, gate, &y, pixels, channels.end - channels.first);
  } else if (stage->kind == TV_STAGE_ROUND) {
    tv_gemm_round(&stage->convolver->strips, rows_of(line_of(input, stage->along.input, lines.first)), pixels,
                  y.data, NULL);
  } else if (stage->kind == TV_STAGE_POINTWISE) {
    run_pointwise(work, stage, lines, channels, line_of(input, stage->along.input, lines.first), y);
  } else if (stage->kind == TV_STAGE_DENSE) {
    tv_convolver_run_rows(stage->convolver, lines, y.dtype, y.stride,
                          &(tv_conv_operands){.x = input->pixels.data,
                                              .packed = stage->packed,
                                              .bias = stage->bias,
                                              .y = y.data,
                                              .epilogue = &stage->epilogue,
                                              .scratch = work->scratch + TV_CHAIN_NOTE_BYTES});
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
  const int64_t kept = wanted.first >= buffer->lines.first
                           ? tv_clamp(buffer->lines.end - wanted.first, 0, wanted.end - wanted.first)
                           : 0;
  if (kept > 0 && wanted.first > buffer->lines.first) {
    memmove(buffer->pixels.data, line_of(buffer, width, wanted.first).data,
            (size_t)(kept * width * buffer->pixels.stride * tv_conv_element_bytes(buffer->pixels.dtype)));
  }
  buffer->lines = wanted;
  return (tv_span){wanted.first + kept, wanted.end};
}

// Takes the next band to be as high as this one, whose first stage computes `lines`.
static void look_ahead(piece *work, tv_span lines) {
  const tv_stage *first = work->job->pass->stages;
  const tv_pixels x = work->held[0].pixels;
  const int64_t line = tv_stage_reach(first, lines).end;
  const int64_t count = tv_min((lines.end - lines.first) * first->down.stride, first->down.input - line);
  work->upcoming = line_of(&work->held[0], first->along.input, line).data;
  work->upcoming_bytes = count * first->along.input * x.stride * tv_conv_element_bytes(x.dtype);
}

static void run_band(piece *work, tv_span band) {
  const tv_chain_pass *pass = work->job->pass;
  tv_span lines[TV_CHAIN_MAX_STAGES];
  lines[pass->count - 1] = band;
  for (int index = pass->count - 1; index > 0; index--) {
    const tv_stage *stage = &pass->stages[index];
    tv_span wanted = tv_stage_reach(stage, lines[index]);
    if (index - 1 == pass->shortcut) {
      // The stages between run ahead of the band, and may be done.
      wanted = (tv_span){wanted.first < wanted.end ? tv_min(wanted.first, band.first) : band.first,
                         tv_max(wanted.end, band.end)};
    }
    lines[index - 1] = slide(&work->held[index], stage->along.input, wanted);
  }
  if (pass->fetcher != NULL) {
    look_ahead(work, lines[0]);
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
  const tv_epilogue average = {.scale = 1 / (float)(last->down.output * last->along.output)};
  micro->pixels->sum(&sums, last->down.output, channels.end - channels.first, mean);
  micro->activation->epilogue(&average, mean, 1, channels.end - channels.first, 0);
}

static void place_lines(piece *work) {
  const pass_job *job = work->job;
  const tv_chain_pass *pass = job->pass;
  const tv_stage *last = &pass->stages[pass->count - 1];
  const int64_t first_input = pass->stages->kind == TV_STAGE_POINTWISE ? 0 : channels_of(work, 0).first;
  work->held[0].pixels = skip(job->x, work->image * job->x_image_stride + first_input);
  for (int index = 0; index < pass->count - 1; index++) {
    const tv_span channels = channels_of(work, index);
    // Pixels start on whole vectors, except around a change of dtype, which is faster as one unbroken run.
    const bool converts = (pass->stages[index].kind == TV_STAGE_CONVERT && !pass->stages[index].gated) ||
                          pass->stages[index + 1].kind == TV_STAGE_CONVERT;
    if (index >= pass->first_sliced) {
      work->held[index + 1].lines = (tv_span){0, 0};
    }
    work->held[index + 1].pixels = (tv_pixels){
        pass->stages[index].y_dtype, work->scratch + pass->buffers[index],
        converts ? channels.end - channels.first
                 : tv_stage_pixel_stride(work->micro, &pass->stages[index], channels.end - channels.first)};
  }
  work->held[pass->count].pixels = skip(
      job->y, work->image * last->down.output * last->along.output * job->y.stride + work->channels.first);
}

// Steps begin where panels do, so that no product is cut narrower than its part is.
static tv_span find_channels(const pass_job *job, int64_t part, int64_t step) {
  const tv_micro *micro = job->chain->micro;
  const tv_span whole = tv_conv_channel_part(micro, job->pass->stages[job->pass->count - 1].outputs,
                                             job->grid.channel_parts, part);
  const int64_t width = tv_chain_panel_width();
  const int64_t skipped = whole.first / width * width;
  const int64_t panels = (whole.end - skipped - micro->width) / width + 1;
  const tv_span span = tv_span_part(panels, 1, job->grid.steps, step);
  return (tv_span){tv_max(skipped + span.first * width, whole.first),
                   step + 1 < job->grid.steps ? skipped + span.end * width : whole.end};
}

static void run_task(void *context, int64_t task, int worker) {
  const pass_job *job = context;
  const tv_chain_grid *grid = &job->grid;
  const int64_t within = task % (grid->bands * grid->steps);
  const int64_t part = task / (grid->bands * grid->steps);
  const int64_t slice = part / grid->line_parts;
  const int64_t image = slice / grid->channel_parts;
  const tv_span channels = find_channels(job, slice % grid->channel_parts, grid->steps > 1 ? within : 0);
  const tv_span lines = tv_span_part(job->pass->stages[job->pass->count - 1].down.output, 1, grid->line_parts,
                                     part % grid->line_parts);
  const tv_span band = tv_span_part(lines.end - lines.first, 1, grid->bands, grid->steps > 1 ? 0 : within);

  piece *work =
      (piece *)(job->operands->worker_scratch + (size_t)worker * job->operands->worker_scratch_stride);
  if (work->job == NULL || work->image != image) {
    *work = (piece){.job = job, .micro = job->chain->micro, .image = image, .scratch = (char *)work};
    const tv_stage *first = job->pass->stages;
    work->gate_is_in_weights = tv_stage_gates_weights(first) && gate_weights(work, first);
  }
  if (work->channels.first != channels.first || work->channels.end != channels.end) {
    work->channels = channels;
    place_lines(work);
  }
  run_band(work, (tv_span){lines.first + band.first, lines.first + band.end});
  if (job->line_sums != NULL && grid->line_parts * grid->bands == 1) {
    finish_mean(job, image, channels);
  }
}

static void run_pass(pass_job *job) {
  const tv_chain_operands *operands = job->operands;
  const tv_chain_grid *grid = &job->grid;
  for (int worker = 0; worker < tv_team_size(operands->team); worker++) {
    ((piece *)(operands->worker_scratch + (size_t)worker * operands->worker_scratch_stride))->job = NULL;
  }
  const int64_t parts = job->pass->images * grid->line_parts * grid->channel_parts;
  tv_parallel_for(operands->team, parts * grid->bands * grid->steps, run_task, job);
  for (int64_t image = 0;
       image < job->chain->images && job->line_sums != NULL && grid->line_parts * grid->bands > 1; image++) {
    finish_mean(job, image, (tv_span){0, job->pass->stages[job->pass->count - 1].outputs});
  }
}

void tv_chain_run(const tv_chain *chain, const tv_chain_operands *operands) {
  tv_chain_grid grids[TV_CHAIN_MAX_STAGES];
  const tv_chain_schedule *schedule = tv_chain_choose(chain, tv_team_size(operands->team), grids);
  const tv_stage *end = &chain->joined.passes->stages[chain->joined.passes->count - 1];
  pass_job job = {.chain = chain,
                  .operands = operands,
                  .x = {schedule->passes->stages->x_dtype, (void *)operands->x, chain->x_pixel_stride},
                  .x_image_stride = chain->x_image_stride,
                  .residual = {end->y_dtype, (void *)operands->residual, end->outputs}};
  for (int index = 0; index < schedule->count; index++) {
    job.pass = &schedule->passes[index];
    job.grid = grids[index];
    const tv_stage *last = &job.pass->stages[job.pass->count - 1];
    if (index + 1 < schedule->count) {
      job.y = (tv_pixels){last->y_dtype, operands->scratch + job.pass->y_offset,
                          tv_round_up(last->outputs, chain->micro->width)};
    } else {
      job.y = (tv_pixels){last->y_dtype, operands->y, chain->y_pixel_stride};
      job.line_sums = chain->has_mean ? (float *)(operands->scratch + chain->sums_offset) : NULL;
    }
    run_pass(&job);
    job.residual = last->is_residual ? job.y : job.residual;
    job.x = job.y;
    job.x_image_stride =
        job.pass->images * last->down.output * last->along.output / chain->images * job.y.stride;
  }
}
