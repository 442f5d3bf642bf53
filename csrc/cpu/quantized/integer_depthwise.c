#include "cpu/quantized/integer_depthwise.h"

#include <string.h>

#include "base/memory.h"
#include "cpu/gemm/requantize.h"
#include "cpu/micro/depthwise_int8.h"

enum {
  PIXEL_BYTES = TV_SUM_COLUMNS * sizeof(uint32_t),  // once it is interleaved, or summed
  ROOM_PIXELS = 64,    // that are interleaved at a time, and then read from the first-level cache
  STRETCH_UNIT = 4,    // outputs in a tile
  LISTED_LINES = 32,   // of output, at a time
  SUMMED_PIXELS = 64,  // that wait to be rescaled, unless the kernel does that
};

// How many lines of the window share a lane.
static int64_t group_lines(const tv_int8_filter *filter) {
  return tv_gemm_kernel_at(filter->kernel)->depthwise->lines;
}

static int64_t group_count(const tv_int8_filter *filter) {
  return tv_divide_up(filter->taps / filter->segment_taps, group_lines(filter));
}

// Whole vectors on every processor.
static int64_t row_lanes(const tv_int8_filter *filter) {
  return tv_round_up(filter->columns, TV_ALIGNMENT / sizeof(uint32_t));
}

// Where a tap lies: in which row of weights, and in which bits of its lanes.
typedef struct tap_place {
  int64_t row;
  int shift;
  uint32_t mask;
} tap_place;

static tap_place place_of(const tv_int8_filter *filter, int64_t tap) {
  const int64_t lines = group_lines(filter);
  const int64_t line = tap / filter->segment_taps;
  const int bits = (int)(32 / lines);
  return (tap_place){line / lines * filter->segment_taps + tap % filter->segment_taps,
                     (int)(line % lines) * bits, (1U << bits) - 1};
}

int64_t tv_integer_depthwise_bytes(const tv_int8_filter *filter) {
  return (1 + group_count(filter) * filter->segment_taps) * row_lanes(filter) * (int64_t)sizeof(uint32_t);
}

void tv_integer_depthwise_pack(const tv_int8_filter *filter, const uint8_t *source, tv_span panels,
                               void *packed) {
  const int64_t lanes = row_lanes(filter);
  const tv_span own = {tv_min(panels.first * TV_SUM_COLUMNS, lanes),
                       tv_min(panels.end * TV_SUM_COLUMNS, lanes)};
  const uint8_t flip = filter->is_unsigned ? 0 : 0x80;
  uint32_t *sums = packed;
  for (int64_t row = 0; row <= group_count(filter) * filter->segment_taps; row++) {
    memset(sums + row * lanes + own.first, 0, (size_t)tv_span_length(own) * sizeof *sums);
  }
  for (int64_t tap = 0; tap < filter->taps; tap++) {
    const tap_place place = place_of(filter, tap);
    for (int64_t channel = own.first; channel < tv_min(own.end, filter->columns); channel++) {
      const uint32_t weight = (uint32_t)((source[channel * filter->column_stride + tap] ^ flip) - 0x80);
      sums[(1 + place.row) * lanes + channel] |= (weight & place.mask) << place.shift;
      sums[channel] += weight;
    }
  }
}

void tv_integer_depthwise_unpack(const tv_int8_filter *filter, const void *packed, uint8_t *source) {
  for (int64_t tap = 0; tap < filter->taps; tap++) {
    const tap_place place = place_of(filter, tap);
    const uint32_t *row = (const uint32_t *)packed + (1 + place.row) * row_lanes(filter);
    for (int64_t channel = 0; channel < filter->columns; channel++) {
      source[channel * filter->column_stride + tap] =
          (uint8_t)((row[channel] >> place.shift) + (filter->is_unsigned ? 0x80 : 0));
    }
  }
}

static const tv_window_axis *last_axis(const tv_integer_conv *conv) {
  return &conv->window.axes[conv->window.rank - 1];
}

// All pixels under some outputs are interleaved as one run, unless a run for each tap would be fewer.
static void choose_runs(const tv_window_axis *along, tv_span outputs, tv_depthwise_int8_call *call) {
  const int64_t count = tv_span_length(outputs);
  const int64_t span = tv_integer_conv_span(along, count);
  const bool is_sparse = count * along->kernel < span;
  call->outputs = count;
  call->first_input = outputs.first * along->stride - along->pad_begin;
  call->runs = is_sparse ? along->kernel : 1;
  call->run_length = is_sparse ? count : span;
  call->run_step = is_sparse ? along->stride : 1;
  call->run_distance = along->dilation;
  call->output_step = is_sparse ? 1 : along->stride;
  call->tap_step = is_sparse ? count : along->dilation;
}

static int64_t room_pixels(const tv_integer_conv *conv, int64_t outputs) {
  const tv_window_axis *along = last_axis(conv);
  return group_count(&conv->filter) * tv_min(tv_integer_conv_span(along, outputs), outputs * along->kernel);
}

// A thread's scratch memory has these parts, at offsets in bytes, after the interleaved pixels.
typedef struct scratch_layout {
  int64_t sums;
  int64_t zero_points;
  int64_t lines;
  int64_t end;
} scratch_layout;

static scratch_layout lay_out_scratch(const tv_integer_conv *conv) {
  const tv_int8_filter *filter = &conv->filter;
  scratch_layout layout = {.sums = room_pixels(conv, conv->stretch) * PIXEL_BYTES};
  layout.zero_points = layout.sums + (int64_t)SUMMED_PIXELS * PIXEL_BYTES;
  layout.lines = layout.zero_points + group_count(filter) * filter->segment_taps * PIXEL_BYTES;
  layout.end =
      layout.lines + LISTED_LINES * group_count(filter) * group_lines(filter) * (int64_t)sizeof(int64_t);
  return layout;
}

// Neighbouring stretches both interleave the pixels between them, so none is much shorter than a window.
size_t tv_integer_depthwise_plan(tv_integer_conv *conv) {
  const int64_t least = tv_round_up(tv_min(2 * last_axis(conv)->kernel, SUMMED_PIXELS), STRETCH_UNIT);
  conv->stretch = SUMMED_PIXELS;
  while (conv->stretch > least && room_pixels(conv, conv->stretch) > ROOM_PIXELS) {
    conv->stretch -= STRETCH_UNIT;
  }
  return (size_t)lay_out_scratch(conv).end;
}

// Lists the lines under some lines of output, which are counted through all axes but the last.
static void list_lines(const tv_integer_conv *conv, const tv_integer_band *band, tv_span lines, int64_t each,
                       int64_t *offsets) {
  const int64_t count = conv->filter.taps / conv->filter.segment_taps;
  for (int64_t line = lines.first; line < lines.end; line++) {
    for (int64_t index = 0; index < each; index++) {
      bool is_inside = index < count;
      int64_t offset = 0;
      int64_t stride = last_axis(conv)->input * band->pixel_stride;
      int64_t outputs = line;
      int64_t taps = index;
      for (int axis = conv->window.rank - 2; axis >= 0 && is_inside; axis--) {
        const tv_window_axis *a = &conv->window.axes[axis];
        const int64_t position = (axis > 0 ? outputs % a->output : outputs) * a->stride +
                                 (axis > 0 ? taps % a->kernel : taps) * a->dilation - a->pad_begin;
        is_inside = position >= 0 && position < a->input;
        offset += is_inside ? (position - (axis > 0 ? 0 : band->first_input)) * stride : 0;
        if (axis > 0) {
          stride *= a->input;
          outputs /= a->output;
          taps /= a->kernel;
        }
      }
      *offsets++ = is_inside ? offset : TV_DEPTHWISE_PADDING;
    }
  }
}

// Puts each channel's zero point in the place of each of its weights.
static void spread_zero_points(const tv_int8_filter *filter, const tv_requantizer *requantizer,
                               uint32_t *rows) {
  memset(rows, 0, (size_t)(group_count(filter) * filter->segment_taps * PIXEL_BYTES));
  for (int64_t tap = 0; tap < filter->taps; tap++) {
    const tap_place place = place_of(filter, tap);
    for (int channel = 0; channel < TV_SUM_COLUMNS; channel++) {
      rows[place.row * TV_SUM_COLUMNS + channel] |= ((uint32_t)requantizer->zero_points[channel] & place.mask)
                                                    << place.shift;
    }
  }
}

static bool sees_single_pixels(const tv_window *window) {
  bool single = true;
  for (const tv_window_axis *axis = window->axes; axis < window->axes + window->rank; axis++) {
    single &=
        axis->kernel == 1 && axis->pad_begin == 0 && tv_integer_conv_span(axis, axis->output) <= axis->input;
  }
  return single;
}

typedef struct depthwise_job {
  tv_requantizer requantizer;
  const tv_integer_conv *conv;
  tv_depthwise_int8_call call;
  tv_span outputs;  // of each line
  const int64_t *lines;
  int64_t listed;  // for each line of output
  tv_pace pace;
} depthwise_job;

// Runs the lines that are listed, whose results start at that row, on the channels that are aimed at.
static void run_lines(depthwise_job *job, int64_t lines, int64_t first_row) {
  tv_depthwise_int8_call *call = &job->call;
  const tv_span outputs = job->outputs;
  const int64_t width = tv_span_length(outputs);
  const int64_t stretches = tv_divide_up(width, job->conv->stretch);
  const bool is_direct = tv_requantizer_is_direct(&job->requantizer);
  const int64_t most_lines = is_direct ? lines : stretches == 1 ? SUMMED_PIXELS / width : 1;
  for (int64_t index = 0; index < stretches; index++) {
    const tv_span part =
        stretches > 1 ? tv_span_part(width, STRETCH_UNIT, stretches, index) : (tv_span){0, width};
    choose_runs(last_axis(job->conv), (tv_span){outputs.first + part.first, outputs.first + part.end}, call);
    for (int64_t line = 0; line < lines; line += call->line_count) {
      call->line_count =
          tv_pace_take(&job->pace, tv_min(lines - line, most_lines), call->outputs * job->conv->filter.taps);
      if (call->line_count == 0) {
        return;
      }
      const int64_t row = first_row + line * width + part.first;
      call->lines = job->lines + line * job->listed;
      call->rescale = is_direct ? tv_requantizer_point(&job->requantizer, row, 0) : NULL;
      job->requantizer.gemm->kernel->depthwise->convolve(call);
      if (!is_direct) {
        tv_requantizer_deliver(&job->requantizer, (tv_span){row, row + call->line_count * call->outputs},
                               call->sums);
      }
    }
  }
}

void tv_integer_depthwise_run(const tv_integer_conv *conv, const tv_gemm *gemm, const tv_integer_band *band) {
  const tv_int8_filter *filter = &conv->filter;
  const tv_window_axis *along = last_axis(conv);
  const scratch_layout layout = lay_out_scratch(conv);
  const bool is_one_line = conv->window.rank == 1;
  const int64_t lines_per_row = is_one_line ? 0 : conv->row_pixels / along->output;
  const tv_span lines = {band->rows.first * lines_per_row, tv_max(band->rows.end * lines_per_row, 1)};
  const uint8_t flip = conv->x_is_signed ? 0x80 : 0;
  int64_t *offsets = (int64_t *)(gemm->scratch + layout.lines);
  uint32_t *zero_points = (uint32_t *)(gemm->scratch + layout.zero_points);
  depthwise_job job;
  job.conv = conv;
  job.outputs = is_one_line ? band->rows : (tv_span){0, along->output};
  job.lines = offsets;
  job.listed = group_count(filter) * group_lines(filter);
  job.pace = (tv_pace){.team = gemm->team};
  tv_requantizer_start(&job.requantizer, gemm, band->columns);
  job.call = (tv_depthwise_int8_call){
      .pixel_stride = band->pixel_stride,
      .width = along->input,
      .flip = flip,
      .padding = (uint8_t)job.requantizer.a_zero_point ^ flip,
      .groups = group_count(filter),
      .taps = along->kernel,
      .only_scales = sees_single_pixels(&conv->window) && !job.requantizer.asymmetric,
      .room = (uint32_t *)gemm->scratch,
      .weight_stride = row_lanes(filter),
      .zero_points = job.requantizer.asymmetric ? zero_points : NULL,
      .starts = job.requantizer.starts,
      .sums = (int32_t *)(gemm->scratch + layout.sums),
      .line_rows = tv_span_length(job.outputs)};
  // Here the zero points of the weights, too, are multiplied by bytes that have lost the kernel's offset.
  job.requantizer.a_zero_point -= (uint32_t)gemm->kernel->a_offset;
  for (int64_t line = lines.first; line < lines.end; line += LISTED_LINES) {
    const tv_span some = {line, tv_min(line + LISTED_LINES, lines.end)};
    list_lines(conv, band, some, job.listed, offsets);
    for (int64_t first = band->columns.first; first < band->columns.end; first += TV_SUM_COLUMNS) {
      if (tv_pace_stops(&job.pace, 0)) {
        return;
      }
      const uint32_t *sums = (const uint32_t *)gemm->b.data + first;
      job.call.x = band->x + (first - band->columns.first);
      job.call.channels = tv_min(TV_SUM_COLUMNS, band->columns.end - first);
      job.call.weights = sums + job.call.weight_stride;
      tv_requantizer_aim(&job.requantizer, (tv_span){first, first + job.call.channels}, (const int32_t *)sums,
                         0);
      if (job.requantizer.asymmetric) {
        spread_zero_points(filter, &job.requantizer, zero_points);
      }
      run_lines(&job, tv_span_length(some), (line - lines.first) * job.call.line_rows);
    }
    tv_requantizer_finish(
        &job.requantizer,
        (tv_span){(line - lines.first) * job.call.line_rows, (some.end - lines.first) * job.call.line_rows},
        band->columns);
  }
}
