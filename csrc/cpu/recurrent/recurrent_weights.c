#include "cpu/recurrent/recurrent_weights.h"

#include <string.h>

#include "base/memory.h"
#include "cpu/common/staging.h"
#include "cpu/gemm/rounded.h"
#include "cpu/gemm/strips.h"
#include "graph/precision.h"
#include "ops/recurrent.h"

static bool are_strips(const tv_gate_matrices *matrices) {
  return matrices->blocks.block > 0;
}

static int64_t width_of(const tv_gate_matrices *matrices) {
  return matrices->columns[0] + matrices->columns[1];
}

// The parts of all directions are numbered through.
static int64_t part_count(const tv_gate_matrices *matrices) {
  return 2 * matrices->directions;
}

static tv_span part_columns(const tv_gate_matrices *matrices, int64_t index) {
  const int64_t first = index / 2 * width_of(matrices) + index % 2 * matrices->columns[0];
  return (tv_span){first, first + matrices->columns[index % 2]};
}

static int64_t part_bytes(const tv_gate_matrices *matrices, int part) {
  const int64_t bytes = are_strips(matrices) ? tv_strips_bytes(&matrices->blocks, matrices->columns[part])
                                             : tv_gemm_packed_bytes(tv_gemm_kernel_at(matrices->gemm_kernel),
                                                                    matrices->depth, matrices->columns[part]);
  return tv_round_up(tv_max(bytes, 1), TV_ALIGNMENT);
}

static int64_t part_offset(const tv_gate_matrices *matrices, int64_t index) {
  return (index + 1) / 2 * part_bytes(matrices, 0) + index / 2 * part_bytes(matrices, 1);
}

static void pack_panels(const tv_tensor *source, const void *parameters, void *target) {
  const tv_gate_matrices *matrices = parameters;
  const tv_gemm_matrix b = tv_gemm_strided(source->dtype, source->data, 1, matrices->depth);
  for (int64_t index = 0; index < part_count(matrices); index++) {
    tv_gemm_pack(tv_gemm_kernel_at(matrices->gemm_kernel), &b, (tv_span){0, matrices->depth},
                 part_columns(matrices, index), (char *)target + part_offset(matrices, index));
  }
}

static tv_blocks blocks_in(const tv_gate_matrices *matrices, const tv_tensor *stored) {
  const int64_t count = matrices->directions * width_of(matrices) * matrices->depth;
  return tv_strips_source(&matrices->blocks, 1, count, stored->data);
}

static tv_strip_lines part_lines(const tv_gate_matrices *matrices, int64_t index) {
  const tv_span columns = part_columns(matrices, index);
  return tv_strip_lines_from(columns.first, tv_span_length(columns));
}

static void pack_strips(const tv_tensor *source, const void *parameters, void *target) {
  const tv_gate_matrices *matrices = parameters;
  const tv_blocks blocks = blocks_in(matrices, source);
  for (int64_t index = 0; index < part_count(matrices); index++) {
    tv_strips_pack(&matrices->blocks, part_lines(matrices, index), &blocks,
                   (char *)target + part_offset(matrices, index));
  }
}

static void unpack_strips(const void *packed, const void *parameters, const tv_tensor *source) {
  const tv_gate_matrices *matrices = parameters;
  const tv_blocks blocks = blocks_in(matrices, source);
  memset(source->data, 0, tv_tensor_bytes(source));
  for (int64_t index = 0; index < part_count(matrices); index++) {
    tv_strips_unpack(&matrices->blocks, part_lines(matrices, index),
                     (const char *)packed + part_offset(matrices, index), &blocks);
  }
}

static tv_gemm describe_product(const tv_recurrent_weights *weights, int part, tv_rows a, int64_t rows,
                                tv_dtype dtype) {
  const tv_gate_matrices *matrices = &weights->matrices;
  return (tv_gemm){
      .kernel = weights->kernel,
      .rows = rows,
      .columns = matrices->columns[part],
      .depth = matrices->depth,
      .a = a,
      .b = {.layout = are_strips(matrices) ? TV_GEMM_STRIPS : TV_GEMM_PANELS, .blocks = matrices->blocks},
      .c = {dtype, NULL, {width_of(matrices), NULL}}};
}

// A small R stays in the first-level cache as floats, and a step would spend longer on rounding the state.
static bool suits_strips(int input, const tv_constant *constant, const tv_gate_matrices *matrices) {
  enum { LEAST_STATE_WEIGHTS = 1 << 14 };
  return constant != NULL &&
         tv_encoding_runs_along(constant->encoding, width_of(matrices), matrices->depth, 1) &&
         (input == TV_RECURRENT_W || width_of(matrices) * matrices->depth >= LEAST_STATE_WEIGHTS);
}

tv_status tv_recurrent_weights_plan(tv_resize *resize, int input, const tv_constant *constant,
                                    tv_dtype a_dtype, tv_dtype dtype, int64_t rows,
                                    tv_recurrent_weights *weights) {
  tv_gate_matrices *matrices = &weights->matrices;
  if (constant == NULL) {
    tv_staging_keep_input(resize, input);
  }
  if (dtype == TV_FLOAT32 && suits_strips(input, constant, matrices)) {
    const tv_block_layout layout = tv_strips_layout(constant->encoding);
    matrices->blocks = tv_node_is_int8(resize->node) ? tv_gemm_layout_for_rounded(layout) : layout;
    a_dtype = tv_node_is_int8(resize->node) ? TV_INT8 : a_dtype;
  } else {
    weights->kernel =
        tv_gemm_find(dtype, constant != NULL ? dtype : resize->inputs[input]->dtype, TV_GEMM_PANELS);
    matrices->gemm_kernel = tv_gemm_kernel_index(weights->kernel);
  }
  // The first part is the wider one, and so needs the most.
  tv_gemm gemm = describe_product(weights, 0, (tv_rows){a_dtype, NULL, {matrices->depth, NULL}}, rows, dtype);
  tv_gemm_plan_step(resize, &gemm);
  weights->kernel = gemm.kernel;
  weights->packed_bytes = (size_t)part_offset(matrices, part_count(matrices));
  if (constant == NULL) {
    return TV_OK;
  }
  const tv_packing panels = {pack_panels,           matrices,         sizeof *matrices, dtype,
                             weights->packed_bytes, .moves_as = dtype};
  const tv_packing strips = {
      pack_strips, matrices, sizeof *matrices, TV_UINT8, weights->packed_bytes, .unpack = unpack_strips};
  const void *packed = NULL;
  TV_TRY(are_strips(matrices) ? tv_weights_pack(resize->weights, constant->stored, &strips, &packed)
                              : tv_weights_pack(resize->weights, constant, &panels, &packed));
  weights->packed = packed;
  return TV_OK;
}

void tv_recurrent_weights_pack(const tv_recurrent_weights *weights, const tv_tensor *source, void *packed) {
  pack_panels(source, &weights->matrices, packed);
}

tv_gemm tv_recurrent_product(const tv_recurrent_weights *weights, int64_t direction, int part, tv_rows a,
                             int64_t rows, void *gates) {
  const tv_dtype dtype = weights->kernel->sums;
  tv_gemm gemm = describe_product(weights, part, a, rows, dtype);
  gemm.b.data = weights->packed + part_offset(&weights->matrices, 2 * direction + part);
  gemm.c.data = tv_real_address(gates, dtype, part * weights->matrices.columns[0]);
  return gemm;
}
