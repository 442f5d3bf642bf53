// Lays B out for the microkernel, in each of its formats.
#include <string.h>

#include "base/cpu.h"
#include "cpu/gemm/gemm.h"

enum {
  NARROWED_ROWS = 64,  // of B, packed as float32 on the stack before they are narrowed
  MAX_SPLIT_K = 8,
};

// In cycles of a core that multiplies two vectors in each.
static const double LEAST_STEP_CYCLES = 0.75;   // of one row: a single vector waits on its own sum
static const double SPLIT_K_VECTOR_CYCLES = 3;  // storing a vector of lanes, and adding and copying them

int64_t tv_gemm_packed_count(const tv_micro *micro, int64_t depth, int64_t columns) {
  return depth * tv_gemm_padded_width(micro, columns);
}

void tv_gemm_pack_panels(const tv_micro *micro, tv_matrix b, int64_t depth, int64_t columns, tv_span panels,
                         float *packed) {
  for (int64_t panel = panels.first; panel < panels.end && depth > 0; panel++) {
    const tv_span span = tv_gemm_panel_columns(micro, columns, panel);
    const int64_t width = span.end - span.first;
    micro->gemm->pack(b.data + span.first * b.column_stride, b.row_stride, b.column_stride, depth, width,
                      packed + span.first * depth, tv_gemm_padded_width(micro, width));
  }
}

void tv_gemm_pack(const tv_micro *micro, tv_matrix b, int64_t depth, int64_t columns, float *packed) {
  tv_gemm_pack_panels(micro, b, depth, columns, (tv_span){0, tv_gemm_panel_count(micro, columns)}, packed);
}

bool tv_gemm_has_pairs(const tv_micro *micro) {
  return micro->gemm->has_pairs && tv_cpu_has(TV_CPU_AVX512_BF16);
}

int64_t tv_gemm_narrow_panel(const tv_micro *micro, tv_gemm_format format, const float *panel, int64_t depth,
                             int64_t width, float *target) {
  if (format != TV_GEMM_BFLOAT16_PAIRS) {
    micro->narrow->narrow(format == TV_GEMM_FLOAT16 ? TV_FLOAT16 : TV_BFLOAT16, panel, target, depth * width);
    return depth * width / 2;
  }
  for (int64_t row = 0; row < depth; row += 2) {
    uint16_t halves[2 * TV_GEMM_MAX_COLUMNS] = {0};
    uint32_t pairs[TV_GEMM_MAX_COLUMNS] = {0};
    micro->narrow->narrow(TV_BFLOAT16, panel + row * width, halves, tv_min(depth - row, 2) * width);
    for (int64_t i = 0; i < width; i++) {
      pairs[i] = halves[i] | (uint32_t)halves[width + i] << 16;
    }
    memcpy(target + row / 2 * width, pairs, (size_t)width * sizeof(float));
  }
  return tv_divide_up(depth, 2) * width;
}

int64_t tv_gemm_packed_count_as(const tv_micro *micro, tv_gemm_format format, int64_t depth,
                                int64_t columns) {
  const int64_t steps = format == TV_GEMM_BFLOAT16_PAIRS ? tv_divide_up(depth, 2) : depth;
  return tv_gemm_packed_count(micro, steps, columns) * tv_gemm_element_bytes(format) / (int64_t)sizeof(float);
}

void tv_gemm_pack_as(const tv_micro *micro, tv_gemm_format format, tv_matrix b, int64_t depth,
                     int64_t columns, float *packed) {
  if (format == TV_GEMM_FLOAT32) {
    tv_gemm_pack(micro, b, depth, columns, packed);
    return;
  }
  float piece[NARROWED_ROWS * TV_GEMM_MAX_COLUMNS];
  for (int64_t panel = 0; panel < tv_gemm_panel_count(micro, columns); panel++) {
    const tv_span span = tv_gemm_panel_columns(micro, columns, panel);
    const int64_t width = tv_gemm_padded_width(micro, span.end - span.first);
    for (int64_t row = 0; row < depth; row += NARROWED_ROWS) {
      const int64_t rows = tv_min(depth - row, NARROWED_ROWS);
      micro->gemm->pack(b.data + row * b.row_stride + span.first * b.column_stride, b.row_stride,
                        b.column_stride, rows, span.end - span.first, piece, width);
      packed += tv_gemm_narrow_panel(micro, format, piece, rows, width, packed);
    }
  }
}

int tv_gemm_choose_split_k(const tv_micro *micro, int64_t depth, int64_t columns, int64_t run) {
  int best = 1;
  double least = INFINITY;
  for (int split_k = 1; split_k <= tv_min(MAX_SPLIT_K, micro->width) && run % split_k == 0; split_k *= 2) {
    const int64_t vectors = tv_divide_up(columns * split_k, micro->width);
    // Unfolded, a partial vector is also slow to store and to finish.
    const double cycles = (double)depth / split_k * fmax((double)vectors / 2, LEAST_STEP_CYCLES) +
                          (split_k > 1              ? (double)vectors * SPLIT_K_VECTOR_CYCLES
                           : columns < micro->width ? 2 * SPLIT_K_VECTOR_CYCLES
                                                    : 0);
    if (vectors <= micro->gemm->panel_vectors + 1 && cycles < least) {
      best = split_k;
      least = cycles;
    }
  }
  return best;
}

void tv_gemm_pack_split_k(const tv_micro *micro, int split_k, const float *packed, int64_t depth,
                          int64_t columns, float *target) {
  const int64_t width = tv_gemm_padded_width(micro, columns);
  const int64_t lanes = tv_gemm_padded_width(micro, columns * split_k);
  for (int64_t row = 0; row < depth; row += split_k) {
    for (int64_t lane = 0; lane < lanes; lane++) {
      *target++ = lane < columns * split_k ? packed[(row + lane % split_k) * width + lane / split_k] : 0;
    }
  }
}

void tv_gemm_scale_depth(const tv_micro *micro, int split_k, const float *packed, int64_t depth,
                         int64_t columns, const float *factors, float *target) {
  for (int64_t panel = 0; panel < tv_gemm_panel_count(micro, columns * split_k); panel++) {
    const tv_span span = tv_gemm_panel_columns(micro, columns * split_k, panel);
    micro->gemm->scale(packed + span.first * depth, factors, split_k, depth / split_k,
                       tv_gemm_padded_width(micro, span.end - span.first), target + span.first * depth);
  }
}
