#include "cpu/gemm/weights.h"

#include "cpu/matmul/batched.h"
#include "ops/fused.h"
#include "tensor/encoded_constant.h"

typedef struct packing_parameters {
  int64_t depth;
  int64_t columns;
  int64_t transposed;
  int64_t format;  // a tv_gemm_format
} packing_parameters;

static tv_matrix matrix_at(const packing_parameters *p, const tv_tensor *source, int64_t index) {
  const float *data = (const float *)source->data + index * p->depth * p->columns;
  return p->transposed ? (tv_matrix){data, 1, p->depth} : (tv_matrix){data, p->columns, 1};
}

static void pack_panels(const tv_tensor *source, const void *parameters, void *target) {
  const packing_parameters *p = parameters;
  const tv_micro *micro = tv_micro_get();
  const tv_gemm_format format = (tv_gemm_format)p->format;
  const int64_t count = tv_gemm_packed_count_as(micro, format, p->depth, p->columns);
  for (int64_t index = 0; index * p->depth * p->columns < tv_tensor_count(source); index++) {
    tv_gemm_pack_as(micro, format, matrix_at(p, source, index), p->depth, p->columns,
                    (float *)target + index * count);
  }
}

typedef struct block_parameters {
  tv_block_layout layout;
  int64_t columns;
  int64_t inner;  // of the encoding
} block_parameters;

static tv_blocks blocks_in(const block_parameters *p, const tv_tensor *stored) {
  const tv_encoding encoding = {p->layout.bits == 4 ? TV_INT4 : TV_INT8, p->layout.block, p->layout.depth,
                                p->inner};
  return tv_blocks_at(encoding, p->layout.depth * p->columns, stored->data);
}

static void pack_blocks(const tv_tensor *source, const void *parameters, void *target) {
  const block_parameters *p = parameters;
  const tv_blocks blocks = blocks_in(p, source);
  tv_block_matrix_pack(&(tv_block_matrix){p->layout, p->columns, NULL}, &blocks, target);
}

static void unpack_blocks(const void *packed, const void *parameters, const tv_tensor *source) {
  const block_parameters *p = parameters;
  const tv_blocks blocks = blocks_in(p, source);
  memset(source->data, 0, tv_tensor_bytes(source));
  tv_block_matrix_unpack(&(tv_block_matrix){p->layout, p->columns, NULL}, packed, &blocks);
}

static tv_status prepare_blocks(tv_weights *weights, const tv_constant *b, int64_t columns,
                                tv_block_matrix *out_matrix) {
  const tv_encoding encoding = b->encoding;
  const int64_t block = tv_min(encoding.block, tv_round_up(encoding.length, TV_MIN_WEIGHT_BLOCK));
  const block_parameters p = {
      {tv_dtype_bits(encoding.dtype), block, encoding.length, false}, columns, encoding.inner};
  *out_matrix = (tv_block_matrix){p.layout, columns, NULL};
  const tv_packing packing = {pack_blocks,
                              &p,
                              sizeof p,
                              TV_UINT8,
                              (size_t)tv_block_matrix_bytes(out_matrix),
                              .unpack = unpack_blocks};
  const void *packed = NULL;
  TV_TRY(tv_weights_pack(weights, b->stored, &packing, &packed));
  out_matrix->strips = packed;
  return TV_OK;
}

// Pairs need A in bfloat16 as well, and rows of A that end on a whole pair.
static tv_gemm_format panel_format(tv_dtype stored, tv_dtype computed, int64_t depth) {
  if (stored == TV_BFLOAT16) {
    const bool native = computed == TV_BFLOAT16 && depth % 2 == 0 && tv_gemm_has_pairs(tv_micro_get());
    return native ? TV_GEMM_BFLOAT16_PAIRS : TV_GEMM_BFLOAT16;
  }
  return stored == TV_FLOAT16 ? TV_GEMM_FLOAT16 : TV_GEMM_FLOAT32;
}

tv_status tv_matmul_weights_prepare(tv_prepare *prepare, tv_matmul_weights *out_weights) {
  const tv_constant *b = tv_value_constant(tv_node_input(prepare->node, TV_FUSED_WEIGHTS));
  if (b == NULL || tv_tensor_count(&b->tensor) == 0) {
    return TV_OK;
  }
  // A vector is one column, which is one row transposed.
  const bool transposed = tv_node_int(prepare->node, "transB") != 0 || b->tensor.rank == 1;
  packing_parameters p = {.depth = tv_size_from_end(&b->tensor, transposed ? 1 : 2),
                          .columns = tv_size_from_end(&b->tensor, transposed ? 2 : 1),
                          .transposed = transposed};
  const int64_t matrices = tv_tensor_count(&b->tensor) / (p.depth * p.columns);
  tv_prepare_take(prepare, TV_FUSED_WEIGHTS);
  if (matrices == 1 && (transposed ? tv_encoding_runs_along(b->encoding, p.columns, p.depth, 1)
                                   : tv_encoding_runs_along(b->encoding, p.depth, p.columns, 0))) {
    return prepare_blocks(prepare->weights, b, p.columns, &out_weights->blocks);
  }
  const tv_dtype stored = tv_constant_float_storage(b);
  p.format = out_weights->format = panel_format(stored, b->tensor.dtype, p.depth);
  out_weights->packed_count =
      tv_gemm_packed_count_as(tv_micro_get(), out_weights->format, p.depth, p.columns);
  const tv_packing packing = {pack_panels,
                              &p,
                              sizeof p,
                              TV_FLOAT32,
                              (size_t)(matrices * out_weights->packed_count) * sizeof(float),
                              .moves_as = stored};
  const void *packed = NULL;
  TV_TRY(tv_weights_pack(prepare->weights, b, &packing, &packed));
  out_weights->packed = packed;
  return TV_OK;
}
