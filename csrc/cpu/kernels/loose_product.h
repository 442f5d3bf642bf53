// C = A B where nothing is known in advance: for kernels that find their matrices while they run.
#pragma once

#include "base/threads.h"
#include "tensor/dtype.h"

// Strides count elements. The rows of A and of C are dense.
typedef struct tv_loose_product {
  tv_dtype dtype;  // float32, float64, or int64, which wraps.
  int64_t rows;
  int64_t columns;
  int64_t depth;
  const void *a;
  int64_t a_row_stride;
  const void *b;
  int64_t b_row_stride;
  int64_t b_column_stride;
  void *c;
  int64_t c_row_stride;
} tv_loose_product;

// The scratch memory that one thread needs; it does not depend on the rows.
size_t tv_loose_product_scratch(const tv_loose_product *product);

// A product falls into parts that threads may compute in any order.
int64_t tv_loose_product_parts(const tv_loose_product *product);
int64_t tv_loose_product_part_cost(const tv_loose_product *product);  // As for tv_parallel_range.
void tv_loose_product_run(const tv_loose_product *product, int64_t part, void *scratch, tv_pace *pace);
