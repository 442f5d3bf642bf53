// Cuts a chain into passes and bands, and shares the passes among threads, by counting multiplies and bytes.
#include "base/cpu.h"
#include "base/memory.h"
#include "cpu/conv/chain.h"

enum {
  BANDS_PER_CACHE = 2,  // the rest of the second-level cache is for weights and for the input
  WEIGHTS_PER_CACHE = 4,
  MIN_BAND_PIXELS = 96,   // each band reads all the weights
  MAX_CUT_LINES = 64,     // an image with more gives every thread a band that is worth its halo
  MIN_FETCHED_BANDS = 4,  // with fewer, the first band's wait for its weights matters more
  MAX_STEPS = 6,          // tasks in one part, unless it has more bands
};

// In cycles of a core that multiplies two vectors in each.
static const double PRODUCT_START_CYCLES = 4;
static const double WINDOW_TAP_CYCLES = 0.8;
static const double CONVERT_CYCLES = 2;
static const double BYTES_PER_CYCLE =
    32;  // of what comes from beyond the core's caches, behind the multiplies
static const double HAND_OVER_CYCLES = 4000;
static const double MIN_TASK_CYCLES = 1e4;

static bool mixes_channels(const tv_stage *stage) {
  return stage->kind == TV_STAGE_POINTWISE || stage->kind == TV_STAGE_DENSE;
}

static bool prepares(const tv_stage *stage) {
  return stage->kind == TV_STAGE_CONVERT || stage->kind == TV_STAGE_ROUND;
}

static bool has_window(const tv_stage *stage) {
  return stage->kind != TV_STAGE_POINTWISE && !prepares(stage);
}

static int64_t lines_under(const tv_stage *stage, int64_t lines) {
  const tv_conv_axis *down = &stage->down;
  return tv_min((lines - 1) * down->stride + (down->kernel - 1) * down->dilation + 1, down->input);
}

static int64_t line_bytes(const tv_micro *micro, const tv_stage *stage) {
  return stage->along.output * tv_stage_pixel_stride(micro, stage, stage->outputs) *
         tv_conv_element_bytes(stage->y_dtype);
}

// What its stages use in turn.
static int64_t own_scratch_bytes(const tv_chain_pass *pass) {
  int64_t most = 0;
  for (int index = 0; index < pass->count; index++) {
    most = tv_max(most, pass->stages[index].scratch_bytes);
  }
  return most;
}

// Places the buffers for the pass's band, and returns their end.
static int64_t place_buffers(const tv_micro *micro, tv_chain_pass *pass) {
  int64_t end = TV_CHAIN_NOTE_BYTES + tv_round_up(own_scratch_bytes(pass), TV_ALIGNMENT);
  int64_t lines = pass->band;
  for (int index = pass->count - 2; index >= 0; index--) {
    lines = lines_under(&pass->stages[index + 1], lines);
    pass->buffers[index] = end;
    end += tv_round_up(lines * line_bytes(micro, &pass->stages[index]), TV_ALIGNMENT);
  }
  return end;
}

// Returns the scratch that a thread needs.
static int64_t choose_band(const tv_micro *micro, tv_chain_pass *pass) {
  const tv_stage *last = &pass->stages[pass->count - 1];
  const int64_t least = tv_divide_up(MIN_BAND_PIXELS, tv_max(last->along.output, 1));
  const int64_t budget = (int64_t)tv_cpu_get()->l2_bytes / BANDS_PER_CACHE;
  const int64_t fixed = own_scratch_bytes(pass);
  for (pass->band = tv_max(last->down.output, 1); pass->band > least;) {
    // The output counts too, since a mean reads it again.
    if (place_buffers(micro, pass) - fixed + pass->band * line_bytes(micro, last) <= budget) {
      break;
    }
    pass->band = tv_max(pass->band * 3 / 4, least);
  }
  return place_buffers(micro, pass);
}

static void flatten(const tv_chain *chain, tv_chain_pass *pass, bool reads_x) {
  const tv_stage *first = pass->stages;
  int64_t pixels = first->down.input * first->along.input;
  if (!first->gated && (!reads_x || chain->x_image_stride == pixels * chain->x_pixel_stride)) {
    pixels *= pass->images;
    pass->images = 1;
  }
  for (tv_stage *stage = pass->stages; stage < pass->stages + pass->count; stage++) {
    stage->along = stage->down = TV_CONV_UNIT_AXIS;
    stage->down.input = stage->down.output = pixels;
  }
}

// Threads may take different channels from the last stage that mixes them, if little stands before it.
static int find_first_sliced(const tv_chain_pass *pass) {
  int found = 0;
  bool follows_little = true;
  for (int index = 0; index < pass->count; index++) {
    const tv_stage *stage = &pass->stages[index];
    if (mixes_channels(stage)) {
      if (stage->kind == TV_STAGE_DENSE || stage->is_unsplit || !follows_little) {
        return pass->count;
      }
      found = index;
    }
    follows_little &= prepares(stage);
  }
  return found;
}

// The longest product, if all the weights stay in the cache from band to band and so need no prefetching.
static const tv_stage *find_fetcher(const tv_chain_pass *pass) {
  const tv_stage *found = NULL;
  int64_t weights = 0;
  for (const tv_stage *stage = pass->stages; stage < pass->stages + pass->count; stage++) {
    if (stage->kind == TV_STAGE_POINTWISE) {
      weights += stage->weight_bytes;
      found = found == NULL || stage->weight_bytes > found->weight_bytes ? stage : found;
    }
  }
  const bool long_image = pass->stages[pass->count - 1].down.output > MIN_FETCHED_BANDS * pass->band;
  const tv_convolver *first = pass->stages->convolver;
  const bool whole_lines = pass->stages->kind != TV_STAGE_DENSE || (first != NULL && !first->filter.variant);
  return weights <= (int64_t)tv_cpu_get()->l2_bytes / WEIGHTS_PER_CACHE && long_image && whole_lines ? found
                                                                                                     : NULL;
}

static void plan_pass(tv_chain *chain, tv_chain_pass *pass, bool reads_x, bool writes_y) {
  bool flat = !(writes_y && chain->has_mean);
  for (int index = 0; index < pass->count; index++) {
    flat &= !has_window(&pass->stages[index]);
  }
  pass->images = chain->images;
  if (flat) {
    flatten(chain, pass, reads_x);
  }
  pass->shortcut = -1;
  for (int index = 0; index < pass->count - 1; index++) {
    pass->shortcut = pass->stages[index].is_residual ? index : pass->shortcut;
  }
  pass->first_sliced = find_first_sliced(pass);
  chain->worker_scratch_bytes = tv_max(chain->worker_scratch_bytes, choose_band(chain->micro, pass));
  pass->fetcher = find_fetcher(pass);
  if (!writes_y) {
    const tv_stage *last = &pass->stages[pass->count - 1];
    pass->y_offset = chain->scratch_bytes;
    chain->scratch_bytes +=
        tv_round_up(pass->images * last->down.output * line_bytes(chain->micro, last), TV_ALIGNMENT);
  }
}

static bool can_begin_pass(const tv_stage *stages, int index) {
  const tv_stage *stage = &stages[index];
  const bool begins_product =
      stage->kind == TV_STAGE_ROUND || (stage->kind == TV_STAGE_POINTWISE && stage->x_dtype != TV_INT8);
  return begins_product && (index > 1 || stages->kind != TV_STAGE_CONVERT);
}

// Where a chain is cut, a residual outlives its pass, and so must be the output of one.
static bool is_cut_at(const tv_stage *stages, int index) {
  return can_begin_pass(stages, index) || stages[index - 1].is_residual;
}

static tv_status plan_schedule(tv_chain *chain, const tv_stage *given, int count, bool cuts,
                               tv_region *region) {
  tv_chain_schedule *schedule = cuts ? &chain->cut : &chain->joined;
  tv_stage *stages = tv_region_copy(region, given, (size_t)count, sizeof *given);
  schedule->passes = TV_REGION_NEW(region, tv_chain_pass, cuts ? count : 1);
  if (stages == NULL || schedule->passes == NULL) {
    return tv_out_of_memory();
  }
  for (int first = 0, end = 1; end <= count; end++) {
    if (end == count || (cuts && is_cut_at(given, end))) {
      tv_chain_pass *pass = &schedule->passes[schedule->count++];
      *pass = (tv_chain_pass){.stages = stages + first, .count = end - first};
      plan_pass(chain, pass, first == 0, end == count);
      first = end;
    }
  }
  return TV_OK;
}

tv_status tv_chain_plan(tv_chain *chain, const tv_stage *stages, int count, tv_region *region) {
  const tv_stage *last = &stages[count - 1];
  TV_TRY(plan_schedule(chain, stages, count, false, region));
  bool can_cut = false;
  for (int index = 1; index < count; index++) {
    can_cut |= can_begin_pass(stages, index);
  }
  if (can_cut && last->down.output <= MAX_CUT_LINES &&
      chain->images * last->down.output <= 2 * MAX_CUT_LINES) {
    TV_TRY(plan_schedule(chain, stages, count, true, region));
  }
  chain->sums_offset = chain->scratch_bytes;
  if (chain->has_mean) {
    chain->scratch_bytes += chain->images * last->down.output * last->outputs * (int64_t)sizeof(float);
  }
  return TV_OK;
}

// For one vector of one output pixel.
static double vector_cycles(const tv_micro *micro, const tv_stage *stage) {
  const double taps = (double)(stage->down.kernel * stage->along.kernel);
  if (!mixes_channels(stage)) {
    return prepares(stage) ? CONVERT_CYCLES : taps * WINDOW_TAP_CYCLES;
  }
  return taps * (double)stage->inputs * micro->width / stage->rate + PRODUCT_START_CYCLES;
}

// The longest task of a grid.
static double task_cycles(const tv_micro *micro, const tv_chain_pass *pass, int64_t line_parts,
                          int64_t channel_parts) {
  int64_t lines = tv_divide_up(pass->stages[pass->count - 1].down.output, line_parts);
  double cycles = 0;
  double share = 1;
  for (int index = pass->count - 1; index >= 0; index--) {
    const tv_stage *stage = &pass->stages[index];
    const int64_t all = tv_divide_up(stage->outputs, micro->width);
    const int64_t vectors = index >= pass->first_sliced ? tv_divide_up(all, channel_parts) : all;
    share = (double)vectors / (double)all;
    cycles += (double)(lines * stage->along.output * vectors) * vector_cycles(micro, stage);
    if (mixes_channels(stage)) {
      cycles += share * (double)stage->weight_bytes / BYTES_PER_CYCLE;
      share = 1;
    }
    // With two parts, each has padding on one side.
    lines = line_parts == 1 ? stage->down.input
                            : lines_under(stage, lines) - (line_parts == 2 ? stage->down.pad : 0);
  }
  const tv_stage *first = pass->stages;
  const int64_t bytes = lines * first->along.input * first->inputs * tv_conv_element_bytes(first->x_dtype);
  return cycles + share * (double)bytes / BYTES_PER_CYCLE;
}

static tv_chain_grid choose_grid(const tv_micro *micro, const tv_chain_pass *pass, int threads) {
  const tv_stage *last = &pass->stages[pass->count - 1];
  const int64_t most_slices = pass->first_sliced < pass->count ? tv_max(last->outputs / micro->width, 1) : 1;
  tv_chain_grid best = {1, 1, 1, 1,
                        task_cycles(micro, pass, 1, 1) * (double)tv_divide_up(pass->images, threads)};
  int64_t parts = threads;  // of an image: the fewest that come out even over the threads
  for (int64_t divisor = 2; divisor <= tv_min(threads, pass->images); divisor++) {
    parts = threads % divisor == 0 && pass->images % divisor == 0 ? threads / divisor : parts;
  }
  const int64_t turns = pass->images * parts / threads;
  for (int64_t slices = 1; slices <= tv_min(parts, most_slices) && parts > 1; slices++) {
    const double cycles = task_cycles(micro, pass, parts / slices, slices) * (double)turns + HAND_OVER_CYCLES;
    if (cycles < best.cycles) {
      best = (tv_chain_grid){parts / slices, slices, 1, 1, cycles};
    }
  }
  const int64_t part_count = pass->images * best.line_parts * best.channel_parts;
  const int64_t lines = tv_divide_up(last->down.output, best.line_parts);
  const int64_t tasks = threads > 1 && part_count < (int64_t)MAX_STEPS * threads
                            ? (int64_t)fmin(best.cycles / MIN_TASK_CYCLES, MAX_STEPS)
                            : 1;
  const int64_t band_tasks = tv_min(tasks, lines * last->along.output / MIN_BAND_PIXELS);
  best.bands = tv_max(tv_divide_up(lines, pass->band),
                      best.channel_parts > 1 ? 1 : tv_max(tv_min(band_tasks, lines), 1));
  if (best.bands == 1) {
    const int64_t panel_vectors = tv_chain_panel_width() / micro->width;
    best.steps = tv_clamp(most_slices / best.channel_parts / panel_vectors, 1, tv_max(tasks, 1));
  }
  return best;
}

const tv_chain_schedule *tv_chain_choose(const tv_chain *chain, int threads, tv_chain_grid *out_grids) {
  const tv_chain_grid joined = choose_grid(chain->micro, chain->joined.passes, threads);
  double cycles = 0;
  for (int index = 0; index < chain->cut.count; index++) {
    out_grids[index] = choose_grid(chain->micro, &chain->cut.passes[index], threads);
    cycles += out_grids[index].cycles;
  }
  if (chain->cut.count > 0 && cycles < joined.cycles) {
    return &chain->cut;
  }
  out_grids[0] = joined;
  return &chain->joined;
}
