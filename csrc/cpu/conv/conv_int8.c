#include "cpu/conv/conv_int8.h"

#include <string.h>

#include "base/memory.h"
#include "cpu/gemm/rounded.h"
#include "cpu/gemm/strips.h"

enum { WINDOWS_AT_A_TIME = 16 };  // Rounding wants a vector's width of blocks.

void tv_conv_int8_init(tv_convolver *convolver) {
  const tv_conv *conv = &convolver->conv;
  convolver->strips = tv_gemm_layout_for_rounded(tv_strips_layout(conv->encoding));
  convolver->strips.taps = tv_conv_rounds_windows(conv) ? 1 : tv_conv_taps(&convolver->filter);
  tv_convolver_use_kernel(convolver, tv_gemm_find_rounded(&convolver->strips));
}

typedef struct strip_parameters {
  tv_conv_filter filter;
  tv_block_layout layout;
  int64_t inner;  // of the encoding
  int64_t group_bytes;
} strip_parameters;

static tv_blocks blocks_in(const strip_parameters *p, const tv_tensor *stored) {
  const tv_conv_channels *channels = &p->filter.channels;
  return tv_strips_source(&p->layout, p->inner, channels->groups * channels->w_group_stride, stored->data);
}

// The line that starts at that element of the weights. It serves for differences of elements too.
static int64_t line_at(const strip_parameters *p, int64_t element) {
  const int64_t slab = p->layout.depth * p->inner;
  return element / slab * p->inner + element % slab;
}

static tv_strip_lines lines_of(const strip_parameters *p, int64_t group, int64_t tap) {
  const tv_conv_channels *channels = &p->filter.channels;
  return (tv_strip_lines){
      .columns = channels->outputs * channels->phases,
      .tap = tap,
      .first = line_at(p, group * channels->w_group_stride + tv_conv_tap_offset(&p->filter, tap)),
      .step = line_at(p, channels->w_output_stride),
      .run = channels->outputs,
      .run_step = line_at(p, channels->w_phase_stride)};
}

static void pack_strips(const tv_tensor *source, const void *parameters, void *target) {
  const strip_parameters *p = parameters;
  const tv_blocks blocks = blocks_in(p, source);
  for (int64_t group = 0; group < p->filter.channels.groups; group++) {
    for (int64_t tap = 0; tap < p->layout.taps; tap++) {
      tv_strips_pack(&p->layout, lines_of(p, group, tap), &blocks, (char *)target + group * p->group_bytes);
    }
  }
}

static void unpack_strips(const void *packed, const void *parameters, const tv_tensor *source) {
  const strip_parameters *p = parameters;
  const tv_blocks blocks = blocks_in(p, source);
  memset(source->data, 0, tv_tensor_bytes(source));
  for (int64_t group = 0; group < p->filter.channels.groups; group++) {
    for (int64_t tap = 0; tap < p->layout.taps; tap++) {
      tv_strips_unpack(&p->layout, lines_of(p, group, tap), (const char *)packed + group * p->group_bytes,
                       &blocks);
    }
  }
}

int64_t tv_conv_int8_packed_bytes(const tv_convolver *convolver) {
  const tv_conv_channels *channels = &convolver->conv.channels;
  return tv_strips_bytes(&convolver->strips, channels->outputs * channels->phases);
}

tv_status tv_conv_int8_pack(tv_weights *weights, const tv_constant *constant, const tv_convolver *convolver,
                            const void **out_packed) {
  const strip_parameters p = {convolver->filter, convolver->strips, constant->encoding.inner,
                              tv_conv_int8_packed_bytes(convolver)};
  const bool has_all = tv_conv_weight_count(&p.filter) == tv_tensor_count(&constant->tensor);
  const tv_packing packing = {pack_strips,
                              &p,
                              sizeof p,
                              TV_UINT8,
                              (size_t)convolver->packed_bytes,
                              .unpack = has_all ? unpack_strips : NULL};
  return tv_weights_pack(weights, constant->stored, &packing, out_packed);
}

static int64_t rows_bytes(const tv_block_layout *layout, int64_t windows) {
  return tv_round_up(windows * tv_rounded_row_bytes(layout), TV_ALIGNMENT);
}

int64_t tv_conv_window_bytes(const tv_convolver *convolver, int64_t windows) {
  const tv_block_layout *layout = &convolver->strips;
  return tv_conv_rounds_windows(&convolver->conv)
             ? rows_bytes(layout, windows) + WINDOWS_AT_A_TIME * layout->depth * (int64_t)sizeof(float)
             : 0;
}

// Runs are mostly too short to repay a call of memcpy.
static void copy_run(const float *source, int64_t count, float *target) {
  enum { FOUR = 4 };
  int64_t done = 0;
  for (; done + FOUR <= count; done += FOUR) {
    memcpy(target + done, source + done, FOUR * sizeof(float));
  }
  for (; done < count; done++) {
    target[done] = source[done];
  }
}

void tv_conv_round_windows(const tv_gemm *gemm, char *room) {
  const tv_block_layout *layout = &gemm->b.blocks;
  const int64_t runs = gemm->segments != NULL ? gemm->segment_count : 1;
  const int64_t length = layout->depth / runs;
  float *copies = (float *)(room + rows_bytes(layout, gemm->rows));
  for (int64_t first = 0; first < gemm->rows; first += WINDOWS_AT_A_TIME) {
    const int64_t count = tv_min(WINDOWS_AT_A_TIME, gemm->rows - first);
    for (int64_t row = 0; row < count; row++) {
      const float *window = (const float *)gemm->a.data + tv_row_map_at(gemm->a.map, first + row);
      for (int64_t run = 0; run < runs; run++) {
        copy_run(window + (runs > 1 ? gemm->segments[run] : 0), length, copies + (row * runs + run) * length);
      }
    }
    tv_gemm_round(layout, (tv_rows){TV_FLOAT32, copies, {layout->depth, NULL}}, count,
                  room + first * tv_rounded_row_bytes(layout), NULL);
  }
}
