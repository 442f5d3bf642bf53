// Packs a constant B once, into the model's cache of weights.
#include <string.h>

#include "cpu/gemm/rounded.h"
#include "cpu/gemm/strips.h"
#include "tensor/encoded_constant.h"

typedef struct panel_parameters {
  int64_t kernel;  // its index
  int64_t depth;
  int64_t columns;
  int64_t transposed;
} panel_parameters;

static void pack_panels(const tv_tensor *source, const void *parameters, void *target) {
  const panel_parameters *p = parameters;
  const tv_gemm_kernel *kernel = tv_gemm_kernel_at(p->kernel);
  tv_gemm_matrix b = tv_gemm_strided(source->dtype, source->data, p->transposed ? 1 : p->columns,
                                     p->transposed ? p->depth : 1);
  for (int64_t left = tv_tensor_count(source); left > 0; left -= p->depth * p->columns) {
    tv_gemm_pack(kernel, &b, (tv_span){0, p->depth}, (tv_span){0, p->columns}, target);
    b.data = tv_gemm_advance(b.data, p->depth * p->columns, b.dtype);
    target = (char *)target + tv_gemm_packed_bytes(kernel, p->depth, p->columns);
  }
}

typedef struct strip_parameters {
  tv_block_layout layout;
  int64_t columns;
  int64_t inner;  // of the encoding
} strip_parameters;

static tv_blocks blocks_in(const strip_parameters *p, const tv_tensor *stored) {
  return tv_strips_source(&p->layout, p->inner, p->layout.depth * p->columns, stored->data);
}

static void pack_strips(const tv_tensor *source, const void *parameters, void *target) {
  const strip_parameters *p = parameters;
  const tv_blocks blocks = blocks_in(p, source);
  tv_strips_pack(&p->layout, tv_strip_lines_from(0, p->columns), &blocks, target);
}

static void unpack_strips(const void *packed, const void *parameters, const tv_tensor *source) {
  const strip_parameters *p = parameters;
  const tv_blocks blocks = blocks_in(p, source);
  memset(source->data, 0, tv_tensor_bytes(source));
  tv_strips_unpack(&p->layout, tv_strip_lines_from(0, p->columns), packed, &blocks);
}

static tv_status prepare_strips(tv_weights *weights, const tv_constant *constant, int64_t columns,
                                bool rounded, tv_gemm_weights *out_weights) {
  const tv_encoding encoding = constant->encoding;
  const tv_block_layout layout = tv_strips_layout(encoding);
  const strip_parameters p = {rounded ? tv_gemm_layout_for_rounded(layout) : layout, columns, encoding.inner};
  *out_weights = (tv_gemm_weights){.b = {.layout = TV_GEMM_STRIPS, .blocks = p.layout},
                                   .wants_rounded_a = rounded,
                                   .matrix_bytes = tv_strips_bytes(&p.layout, columns)};
  const tv_packing packing = {
      pack_strips, &p, sizeof p, TV_UINT8, (size_t)out_weights->matrix_bytes, .unpack = unpack_strips};
  return tv_weights_pack(weights, constant->stored, &packing, &out_weights->b.data);
}

tv_status tv_gemm_prepare(tv_weights *weights, const tv_constant *constant, int64_t depth, int64_t columns,
                          bool transposed, bool rounded, tv_gemm_weights *out_weights) {
  const int64_t matrices = tv_tensor_count(&constant->tensor) / (depth * columns);
  if (matrices == 1 && (transposed ? tv_encoding_runs_along(constant->encoding, columns, depth, 1)
                                   : tv_encoding_runs_along(constant->encoding, depth, columns, 0))) {
    return prepare_strips(weights, constant, columns, rounded, out_weights);
  }
  const tv_dtype storage = tv_constant_float_storage(constant);
  const tv_gemm_kernel *kernel = tv_gemm_choose(constant->tensor.dtype, storage, depth, columns);
  // Weights that stay in 16 bits are not widened as a whole on their way.
  const tv_dtype source = storage == kernel->b ? storage : kernel->sums;
  const panel_parameters p = {tv_gemm_kernel_index(kernel), depth, columns, transposed};
  *out_weights =
      (tv_gemm_weights){.kernel = kernel, .matrix_bytes = tv_gemm_packed_bytes(kernel, depth, columns)};
  const tv_packing packing = {
      pack_panels,          &p, sizeof p, source, (size_t)(matrices * out_weights->matrix_bytes),
      .moves_as = kernel->b};
  return tv_weights_pack(weights, constant, &packing, &out_weights->b.data);
}
