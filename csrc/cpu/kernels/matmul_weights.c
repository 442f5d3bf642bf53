#include "cpu/kernels/matmul_weights.h"

#include "cpu/kernels/product.h"
#include "ops/fused.h"

typedef struct packing_parameters {
  int64_t depth;
  int64_t columns;
  int64_t transposed;
  int64_t format;          // a tv_gemm_format,
  tv_block_layout layout;  // unless this has bits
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

static void pack_blocks(const tv_tensor *source, const void *parameters, void *target) {
  const packing_parameters *p = parameters;
  tv_block_matrix_quantize(&(tv_block_matrix){p->layout, p->columns, NULL}, matrix_at(p, source, 0), target);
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
  const tv_weight_format stored = tv_weight_format_for(prepare->options->weights, b);
  tv_packing packing = {.parameters = &p, .parameter_bytes = sizeof p, .dtype = TV_FLOAT32};
  const bool in_blocks = stored.block > 0 && matrices == 1;
  if (in_blocks) {
    const int64_t block = tv_min(stored.block, tv_round_up(p.depth, TV_MIN_WEIGHT_BLOCK));
    p.layout = (tv_block_layout){tv_dtype_bits(stored.dtype), block, p.depth, false};
    out_weights->blocks = (tv_block_matrix){p.layout, p.columns, NULL};
    packing.pack = pack_blocks;
    packing.bytes = (size_t)tv_block_matrix_bytes(&out_weights->blocks);
  } else {
    const tv_dtype dtype = stored.block > 0 ? b->tensor.dtype : stored.dtype;
    p.format = out_weights->format = panel_format(dtype, b->tensor.dtype, p.depth);
    out_weights->packed_count =
        tv_gemm_packed_count_as(tv_micro_get(), out_weights->format, p.depth, p.columns);
    packing.pack = pack_panels;
    packing.moves_as = tv_is_narrow(dtype) ? dtype : TV_FLOAT32;
    packing.bytes = (size_t)(matrices * out_weights->packed_count) * sizeof(float);
  }
  const void *packed = NULL;
  TV_TRY(tv_weights_pack(prepare->weights, tv_prepare_take(prepare, TV_FUSED_WEIGHTS), &packing, &packed));
  out_weights->blocks.strips = in_blocks ? packed : NULL;
  out_weights->packed = in_blocks ? NULL : packed;
  return TV_OK;
}
