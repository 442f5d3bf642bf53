#include "cpu/conv/conv_int8.h"

#include <string.h>

#include "base/memory.h"
#include "cpu/gemm/rounded.h"
#include "cpu/gemm/strips.h"

enum {
  WINDOWS_AT_A_TIME = 16,  // Rounding wants a vector's width of blocks.
  COPIED_AT_A_TIME = 8,
};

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

static int64_t copy_stride(const tv_block_layout *layout) {
  return tv_round_up(layout->depth + COPIED_AT_A_TIME, TV_ALIGNMENT / sizeof(float));
}

int64_t tv_conv_window_bytes(const tv_convolver *convolver, int64_t windows) {
  const tv_block_layout *layout = &convolver->strips;
  return tv_conv_rounds_windows(&convolver->conv)
             ? rows_bytes(layout, windows) +
                   (WINDOWS_AT_A_TIME * copy_stride(layout)) * (int64_t)sizeof(float)
             : 0;
}

// Runs are too short to repay a call of memcpy, or exact ends. What spills over is overwritten by the next.
static void copy_windows(const tv_gemm *gemm, int64_t first, int64_t count, float *copies) {
  const int64_t runs = gemm->segments != NULL ? gemm->segment_count : 1;
  const int64_t length = gemm->depth / runs;
  const int64_t stride = copy_stride(&gemm->b.blocks);
  int64_t starts[WINDOWS_AT_A_TIME];
  for (int64_t row = 0; row < WINDOWS_AT_A_TIME; row++) {
    starts[row] = tv_row_map_at(gemm->a.map, first + tv_min(row, count - 1));
  }
  for (int64_t run = 0; run < runs; run++, copies += length) {
    const float *source = (const float *)gemm->a.data + (runs > 1 ? gemm->segments[run] : 0);
    for (int64_t done = 0; done < length; done += COPIED_AT_A_TIME) {
      float *target = copies + done;
#pragma GCC unroll 16
      for (int row = 0; row < WINDOWS_AT_A_TIME; row++, target += stride) {
        memcpy(target, source + done + starts[row], COPIED_AT_A_TIME * sizeof(float));
      }
    }
  }
}

void tv_conv_round_windows(const tv_gemm *gemm, char *room) {
  const tv_block_layout *layout = &gemm->b.blocks;
  float *copies = (float *)(room + rows_bytes(layout, gemm->rows));
  for (int64_t first = 0; first < gemm->rows; first += WINDOWS_AT_A_TIME) {
    const int64_t count = tv_min(WINDOWS_AT_A_TIME, gemm->rows - first);
    copy_windows(gemm, first, count, copies);
    gemm->kernel->round_a(&(tv_rounding){.layout = layout,
                                         .rows = count,
                                         .end_column = layout->depth,
                                         .x = copies,
                                         .x_stride = copy_stride(layout),
                                         .y = (int8_t *)room + first * tv_rounded_row_bytes(layout)});
  }
}
