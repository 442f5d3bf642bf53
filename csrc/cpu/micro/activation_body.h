// The body of activation.h.
#pragma once

#include "cpu/micro/activation.h"
#include "cpu/micro/row_map.h"
#include "cpu/simd/vec_activation.h"

// An epilogue that is cheap enough for a kernel to apply in its own registers: a clamp, or a hard swish.
typedef struct activation_light {
  bool gates;  // the clamp is of alpha x + beta, and then multiplies x
  float alpha;
  float beta;
  float low;
  float high;
} activation_light;

#define ACTIVATION_NONE ((activation_light){.low = -INFINITY, .high = INFINITY})

// False for any other epilogue, which gives ACTIVATION_NONE.
TV_INLINE bool activation_as_light(const tv_epilogue *epilogue, activation_light *out_light) {
  const tv_activation *activation = &epilogue->activation;
  if (activation->kind == TV_ACTIVATION_HARD_SWISH && epilogue->scale == 1 && epilogue->shift == 0) {
    *out_light = (activation_light){true, activation->alpha, activation->beta, 0, 1};
    return true;
  }
  out_light->gates = false;
  return tv_epilogue_as_clamp(epilogue, &out_light->low, &out_light->high);
}

TV_INLINE tv_vec activation_clamp(activation_light light, tv_vec x) {
  return tv_vec_clamp(x, tv_vec_broadcast(light.low), tv_vec_broadcast(light.high));
}

TV_INLINE tv_vec activation_gate(activation_light light, tv_vec x) {
  const tv_vec line = tv_vec_fma(x, tv_vec_broadcast(light.alpha), tv_vec_broadcast(light.beta));
  return tv_vec_mul(x, activation_clamp(light, line));
}

typedef struct activation_block {
  const float *x;
  float *y;
  tv_row_map rows;
  int64_t first_row;
  int64_t end_row;
  int64_t columns;
} activation_block;

// The narrowest panel of a product has only half the vectors that go together, so they come from two runs.
enum { ACTIVATION_RUN_VECTORS = TV_VEC_TOGETHER / 2, ACTIVATION_RUN = ACTIVATION_RUN_VECTORS * TV_VEC_WIDTH };

TV_INLINE void activation_runs(tv_activation_kind kind, tv_epilogue epilogue, const float *x, float *y,
                               int64_t second) {
  tv_vec values[TV_VEC_TOGETHER];
  int64_t offsets[TV_VEC_TOGETHER];
  TV_UNROLL
  for (int64_t v = 0; v < TV_VEC_TOGETHER; v++) {
    offsets[v] = v / ACTIVATION_RUN_VECTORS * second + v % ACTIVATION_RUN_VECTORS * TV_VEC_WIDTH;
    values[v] = tv_vec_keep(tv_vec_load(x + offsets[v]));
  }
  tv_vec_activate_together(values, kind, epilogue.activation.alpha, epilogue.activation.beta);
  if (epilogue.scale != 1 || epilogue.shift != 0) {
    TV_UNROLL
    for (int v = 0; v < TV_VEC_TOGETHER; v++) {
      values[v] = tv_vec_fma(values[v], tv_vec_broadcast(epilogue.scale), tv_vec_broadcast(epilogue.shift));
    }
  }
  TV_UNROLL
  for (int v = 0; v < TV_VEC_TOGETHER; v++) {
    tv_vec_store(y + offsets[v], values[v]);
  }
}

TV_INLINE void activation_loop(tv_activation_kind kind, tv_epilogue epilogue, activation_block block) {
  epilogue.shift =
      epilogue.shift == 0 ? -0.0F : epilogue.shift;  // changes nothing, not even the sign of a zero
  for (int64_t row = block.first_row; row < block.end_row; row += 2) {
    // The runs are of two rows, or else side by side in the last.
    const int64_t rows = row + 1 < block.end_row ? 2 : 1;
    const int64_t first = tv_row_map_at(block.rows, row);
    const int64_t second = rows == 2 ? tv_row_map_at(block.rows, row + 1) - first : ACTIVATION_RUN;
    const int64_t step = (int64_t)ACTIVATION_RUN * (3 - rows);
    int64_t done = 0;
    for (; done + step <= block.columns; done += step) {
      activation_runs(kind, epilogue, block.x + first + done, block.y + first + done, second);
    }
    for (; done < block.columns; done += TV_VEC_WIDTH) {
      for (int64_t index = 0; index < rows; index++) {
        const int64_t at = first + index * second + done;
        const tv_vec value = tv_vec_activate(tv_vec_load_up_to(block.x + at, block.columns - done), kind,
                                             epilogue.activation.alpha, epilogue.activation.beta);
        tv_vec_store_up_to(
            block.y + at,
            tv_vec_fma(value, tv_vec_broadcast(epilogue.scale), tv_vec_broadcast(epilogue.shift)),
            block.columns - done);
      }
    }
  }
}

TV_NOINLINE void activation_run(const tv_epilogue *epilogue, const activation_block *given) {
  activation_block block = *given;
  if (block.rows.offsets == NULL && block.rows.stride == block.columns) {
    const int64_t start = block.first_row * block.columns;
    block = (activation_block){
        block.x + start, block.y + start, {0, NULL}, 0, 1, (block.end_row - block.first_row) * block.columns};
  }
  // Unrolled, this is a switch in which each kind has a loop of its own.
  TV_UNROLL
  for (int kind = 0; kind < TV_ACTIVATION_COUNT; kind++) {
    if (kind == (int)epilogue->activation.kind) {
      activation_loop((tv_activation_kind)kind, *epilogue, block);
    }
  }
}

static void activation_apply(const tv_activation *activation, const float *x, float *y, int64_t count) {
  activation_run(&(tv_epilogue){.activation = *activation, .scale = 1.0F},
                 &(activation_block){x, y, {0, NULL}, 0, 1, count});
}

static void activation_epilogue(const tv_epilogue *epilogue, float *block, int64_t rows, int64_t columns,
                                int64_t stride) {
  activation_run(epilogue, &(activation_block){block, block, {stride, NULL}, 0, rows, columns});
}

static const tv_micro_activation activation_table = {.apply = activation_apply,
                                                     .epilogue = activation_epilogue};
