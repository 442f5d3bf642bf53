// MatMulNBits, in the forms that passes/precision/nbits.h leaves. Its codes, scales and zeros are rearranged
// into strips without rounding: once if they are constants, and otherwise on each run.
#include "ops/matmul_nbits.h"

#include <string.h>

#include "cpu/common/family.h"
#include "cpu/common/staging.h"
#include "cpu/gemm/rounded.h"
#include "cpu/gemm/strips.h"
#include "cpu/micro/micro.h"
#include "graph/precision.h"

typedef struct nbits_state {
  tv_block_layout layout;
  int64_t columns;
  const void *strips;  // NULL unless the weights are constant
  int64_t file_bits;   // 2-bit codes are kept in 4
  int64_t rounds;      // whether A is rounded to bytes
} nbits_state;

static void store_header(const nbits_state *state, const tv_tensor *const *parts, int64_t column,
                         int64_t block, char *target) {
  const tv_block_layout *layout = &state->layout;
  const int64_t width = tv_micro_get()->width;
  const int64_t blocks = tv_block_count(layout);
  const tv_tensor *zeros = parts[2];
  const int middle = 1 << (layout->bits - 1);
  ((float *)target)[column % width] = (float)tv_tensor_get_float(parts[1], column * blocks + block);
  if (zeros != NULL && zeros->dtype != TV_UINT8) {
    ((float *)target)[width + column % width] =
        (float)(tv_tensor_get_float(zeros, column * blocks + block) - middle);
    return;
  }
  const int zero = tv_nbits_zero(zeros != NULL ? zeros->data : NULL, state->file_bits, blocks, column, block);
  tv_strips_store_zero(layout, target + width * (int64_t)sizeof(float), column % width, zero);
}

// The next word's worth of a column's codes.
static uint32_t read_word(const nbits_state *state, const uint8_t **codes) {
  uint32_t word = 0;
  if (state->file_bits == state->layout.bits) {
    memcpy(&word, *codes, sizeof word);
    *codes += sizeof word;
    return word;
  }
  for (int index = 0; index < 8; index++) {
    word |= (uint32_t)tv_nbits_field(*codes, index, 2) << (4 * index);
  }
  *codes += sizeof word / 2;
  return word;
}

// `parts` are the codes, the scales and the zeros, which may be NULL.
static void fill_strips(const nbits_state *state, const tv_tensor *const *parts, char *strips) {
  const tv_block_layout *layout = &state->layout;
  const int64_t width = tv_micro_get()->width;
  const uint8_t *codes = parts[0]->data;
  memset(strips, 0, (size_t)tv_strips_bytes(&state->layout, state->columns));
  for (int64_t column = 0; column < state->columns; column++) {
    char *target = strips + column / width * tv_block_strip_bytes(layout, width);
    for (int64_t block = 0; block < tv_block_count(layout);
         block++, target += tv_block_bytes(layout) * width) {
      store_header(state, parts, column, block, target);
      uint32_t *words = (uint32_t *)(target + tv_block_header_bytes(layout) * width) + column % width;
      for (int64_t word = 0; word < layout->block * layout->bits / 32; word++) {
        words[word * width] = read_word(state, &codes);
      }
    }
  }
  tv_strips_find_sums(layout, state->columns, strips);
}

typedef struct packing_parameters {
  nbits_state state;
  uint64_t identities[TV_MAX_COMPANIONS];
} packing_parameters;

static void pack_strips(const tv_tensor *sources, const void *parameters, void *target) {
  const tv_tensor *parts[] = {&sources[0], &sources[1], sources[2].data != NULL ? &sources[2] : NULL};
  fill_strips(&((const packing_parameters *)parameters)->state, parts, target);
}

static void write_word(const nbits_state *state, uint32_t word, uint8_t **codes) {
  if (state->file_bits == state->layout.bits) {
    memcpy(*codes, &word, sizeof word);
    *codes += sizeof word;
    return;
  }
  uint16_t pairs = 0;
  for (int index = 0; index < 8; index++) {
    pairs |= (uint16_t)((word >> (4 * index) & 3) << (2 * index));
  }
  memcpy(*codes, &pairs, sizeof pairs);
  *codes += sizeof pairs;
}

static void unpack_codes(const void *strips, const void *parameters, const tv_tensor *source) {
  const nbits_state *state = &((const packing_parameters *)parameters)->state;
  const tv_block_layout *layout = &state->layout;
  const int64_t width = tv_micro_get()->width;
  uint8_t *codes = source->data;
  for (int64_t column = 0; column < state->columns; column++) {
    const char *block = (const char *)strips + column / width * tv_block_strip_bytes(layout, width);
    for (int64_t index = 0; index < tv_block_count(layout);
         index++, block += tv_block_bytes(layout) * width) {
      const uint32_t *words =
          (const uint32_t *)(block + tv_block_header_bytes(layout) * width) + column % width;
      for (int64_t word = 0; word < layout->block * layout->bits / 32; word++) {
        write_word(state, words[word * width], &codes);
      }
    }
  }
}

static tv_status pack_constants(tv_prepare *prepare, nbits_state *state) {
  const tv_constant *companions[] = {tv_prepare_take(prepare, TV_NBITS_SCALES),
                                     tv_prepare_take(prepare, TV_NBITS_ZEROS)};
  const packing_parameters parameters = {
      *state, {companions[0]->identity, companions[1] != NULL ? companions[1]->identity : 0}};
  const tv_packing packing = {pack_strips,
                              &parameters,
                              sizeof parameters,
                              TV_UINT8,
                              (size_t)tv_strips_bytes(&state->layout, state->columns),
                              .unpack = unpack_codes};
  return tv_weights_pack_with(prepare->weights, tv_prepare_take(prepare, TV_NBITS_CODES), companions,
                              &packing, &state->strips);
}

static tv_status prepare_nbits(tv_prepare *prepare) {
  const tv_node *node = prepare->node;
  nbits_state *state = prepare->state;
  const tv_value *zeros = tv_node_input(node, TV_NBITS_ZEROS);
  state->file_bits = tv_node_int(node, "bits");
  state->columns = tv_node_int(node, "N");
  state->layout = (tv_block_layout){.bits = tv_max(state->file_bits, 4),
                                    .block = tv_node_int(node, "block_size"),
                                    .depth = tv_node_int(node, "K"),
                                    .float_zeros = zeros != NULL && zeros->fact.type.dtype != TV_UINT8};
  for (int input = TV_NBITS_CODES; input <= TV_NBITS_ZEROS; input++) {
    if (tv_node_input(node, input) != NULL && tv_value_constant(tv_node_input(node, input)) == NULL) {
      return TV_OK;
    }
  }
  state->rounds = tv_node_is_int8(node);
  state->layout = state->rounds ? tv_gemm_layout_for_rounded(state->layout) : state->layout;
  return pack_constants(prepare, state);
}

static tv_status resize_nbits(tv_resize *resize) {
  const nbits_state *state = resize->state;
  tv_staging_keep_input(resize, TV_NBITS_A);
  tv_staging_keep_input(resize, TV_NBITS_SCALES);
  tv_staging_keep_input(resize, TV_NBITS_ZEROS);
  tv_staging_keep_output(resize, 0);
  tv_gemm *gemm = resize->plan;
  *gemm = (tv_gemm){.rows = tv_tensor_count(resize->outputs[0]) / state->columns,
                    .columns = state->columns,
                    .depth = state->layout.depth,
                    .a = {resize->inputs[TV_NBITS_A]->dtype, NULL, {state->layout.depth, NULL}},
                    .b = {.layout = TV_GEMM_STRIPS, .data = state->strips, .blocks = state->layout},
                    .c = {resize->outputs[0]->dtype, NULL, {state->columns, NULL}}};
  resize->scratch_bytes = state->strips == NULL ? (size_t)tv_strips_bytes(&state->layout, state->columns) : 0;
  if (state->rounds) {
    gemm->a = tv_rounded_rows(&state->layout, NULL);
    resize->scratch_bytes = (size_t)(gemm->rows * gemm->a.map.stride);
  }
  tv_gemm_plan_step(resize, gemm);
  resize->flops = 2 * (double)tv_tensor_count(resize->outputs[0]) * (double)gemm->depth;
  return TV_OK;
}

static tv_status run_nbits(const tv_call *call) {
  const tv_tensor *bias = tv_call_input(call, TV_NBITS_BIAS);
  tv_gemm gemm = *(const tv_gemm *)call->plan;
  if (gemm.b.data == NULL) {
    const tv_tensor *parts[] = {call->inputs[TV_NBITS_CODES], call->inputs[TV_NBITS_SCALES],
                                tv_call_input(call, TV_NBITS_ZEROS)};
    fill_strips(call->state, parts, call->scratch);
    gemm.b.data = call->scratch;
  }
  gemm.c.data = call->outputs[0]->data;
  gemm.bias = bias != NULL ? bias->data : NULL;
  tv_gemm_lend(&gemm, call);
  const tv_tensor *a = call->inputs[TV_NBITS_A];
  if (gemm.a.dtype == TV_INT8) {
    gemm.a.data = call->scratch;
    tv_gemm_round_and_run(&gemm, (tv_rows){a->dtype, a->data, {gemm.depth, NULL}});
  } else {
    gemm.a.data = a->data;
    tv_gemm_run(&gemm, NULL);
  }
  return TV_OK;
}

static const tv_kernel kernels[] = {
    {.op = "MatMulNBits",
     .domain = "com.microsoft",
     .floats_as = TV_FLOAT32,
     .state_size = sizeof(nbits_state),
     .plan_size = sizeof(tv_gemm),
     .prepare = prepare_nbits,
     .resize = resize_nbits,
     .run = run_nbits},
};

TV_DEFINE_KERNELS(matmul_nbits, kernels);
