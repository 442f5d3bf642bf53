// The body of activation.h.
#pragma once

#include "cpu/micro/activation.h"
#include "cpu/micro/row_map.h"
#include "cpu/simd/vec_activation.h"

typedef struct activation_block {
  const float *x;
  float *y;
  tv_row_map rows;
  int64_t first_row;
  int64_t end_row;
  int64_t columns;
} activation_block;

// Mobile networks spend a tenth of their time here.
TV_INLINE void activation_swish(const float *x, float *y, float alpha) {
  tv_vec values[TV_VEC_GATES];
  TV_UNROLL
  for (int64_t v = 0; v < TV_VEC_GATES; v++) {
    values[v] = tv_vec_keep(tv_vec_load(x + v * TV_VEC_WIDTH));
  }
  tv_vec_gates(values, values, alpha, TV_VEC_GATES);
  TV_UNROLL
  for (int64_t v = 0; v < TV_VEC_GATES; v++) {
    tv_vec_store(y + v * TV_VEC_WIDTH, values[v]);
  }
}

TV_INLINE void activation_loop(tv_activation_kind kind, tv_finish finish, activation_block block) {
  const float alpha = finish.activation.alpha;
  const float beta = finish.activation.beta;
  const tv_vec scale = tv_vec_broadcast(finish.scale);
  // Adding -0 changes nothing, not even the sign of a zero.
  const tv_vec shift = tv_vec_broadcast(finish.shift == 0 ? -0.0F : finish.shift);
  const bool plain = finish.scale == 1 && finish.shift == 0;
  const int64_t several = (int64_t)TV_VEC_GATES * TV_VEC_WIDTH;
  for (int64_t row = block.first_row; row < block.end_row; row++) {
    const float *x = block.x + tv_row_map_at(block.rows, row);
    float *y = block.y + tv_row_map_at(block.rows, row);
    int64_t i = 0;
    for (; kind == TV_ACTIVATION_SWISH && plain && i + several <= block.columns; i += several) {
      activation_swish(x + i, y + i, alpha);
    }
    for (; i + TV_VEC_WIDTH <= block.columns; i += TV_VEC_WIDTH) {
      tv_vec_store(y + i, tv_vec_fma(tv_vec_activate(tv_vec_load(x + i), kind, alpha, beta), scale, shift));
    }
    if (i < block.columns) {
      int rest = (int)(block.columns - i);
      tv_vec value = tv_vec_activate(tv_vec_load_partial(x + i, rest), kind, alpha, beta);
      tv_vec_store_partial(y + i, tv_vec_fma(value, scale, shift), rest);
    }
  }
}

TV_NOINLINE void activation_run(const tv_finish *finish, const activation_block *given) {
  activation_block block = *given;
  if (block.rows.offsets == NULL && block.rows.stride == block.columns) {
    const int64_t start = block.first_row * block.columns;
    block = (activation_block){
        block.x + start, block.y + start, {0, NULL}, 0, 1, (block.end_row - block.first_row) * block.columns};
  }
  // Unrolled, this is a switch in which each kind has a loop of its own.
  TV_UNROLL
  for (int kind = 0; kind < TV_ACTIVATION_COUNT; kind++) {
    if (kind == (int)finish->activation.kind) {
      activation_loop((tv_activation_kind)kind, *finish, block);
    }
  }
}

static void activation_apply(const tv_activation *activation, const float *x, float *y, int64_t count) {
  activation_run(&(tv_finish){.activation = *activation, .scale = 1.0F},
                 &(activation_block){x, y, {0, NULL}, 0, 1, count});
}

static void activation_finish(const tv_finish *finish, float *block, int64_t rows, int64_t columns,
                              int64_t stride) {
  activation_run(finish, &(activation_block){block, block, {stride, NULL}, 0, rows, columns});
}

static const tv_micro_activation activation_table = {.apply = activation_apply, .finish = activation_finish};
