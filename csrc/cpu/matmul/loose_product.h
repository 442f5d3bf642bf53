// C = A B where nothing is known in advance: for kernels that find their matrices while they run, and for
// types that the microkernel does not read.
#pragma once

#include "base/threads.h"
#include "tensor/dtype.h"

// Strides count elements.
typedef struct tv_loose_matrix {
  tv_dtype dtype;
  void *data;
  int64_t row_stride;
  int64_t column_stride;
} tv_loose_matrix;

// The type of the sums for a result of `dtype`: float32, float64, or int64, which wraps.
static inline tv_dtype tv_loose_sum_dtype(tv_dtype dtype) {
  return tv_dtype_is_integer(dtype) ? TV_INT64 : dtype == TV_FLOAT64 ? TV_FLOAT64 : TV_FLOAT32;
}

typedef struct tv_loose_product {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  tv_loose_matrix a;
  tv_loose_matrix b;
  tv_loose_matrix c;  // Its rows are dense.
  // Optional. May change the sums of `count` neighbouring results before they are rounded and stored.
  void (*finish)(const void *context, int64_t row, int64_t column, int64_t count, void *sums);
  const void *context;
} tv_loose_product;

// The scratch memory that one thread needs. Fewer rows never need more. More need no more if all three have
// the type of the sums, A has dense rows, and there is no `finish`.
size_t tv_loose_product_scratch(const tv_loose_product *product);

// A product falls into parts that threads may compute in any order.
int64_t tv_loose_product_parts(const tv_loose_product *product);
int64_t tv_loose_product_part_cost(const tv_loose_product *product);  // As for tv_parallel_range.
void tv_loose_product_run(const tv_loose_product *product, int64_t part, void *scratch, tv_pace *pace);
