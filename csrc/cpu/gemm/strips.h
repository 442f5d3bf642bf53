// Products with weights that are stored as blocks of 4-bit or 8-bit codes, in the strips of
// cpu/micro/blocks.h.
//
// A few rows multiply the codes as they stream by. For more, each task widens some strips into the
// second-level cache and hands them to gemm.h. Either way the arithmetic is float32.
#pragma once

#include "backend/kernel.h"
#include "cpu/gemm/gemm.h"
#include "cpu/micro/blocks.h"
#include "tensor/encoding.h"

typedef struct tv_block_matrix {
  tv_block_layout layout;
  int64_t columns;
  const char *strips;
} tv_block_matrix;

// In bytes.
int64_t tv_block_matrix_bytes(const tv_block_matrix *matrix);

// Rearranges encoded blocks, whose lines are the columns, into zeroed strips with int8 zeros; and back, into
// blocks whose levels are zero.
void tv_block_matrix_pack(const tv_block_matrix *matrix, const tv_blocks *blocks, char *strips);
void tv_block_matrix_unpack(const tv_block_matrix *matrix, const char *strips, const tv_blocks *blocks);

// Sets the step's worker scratch and its algorithm.
void tv_block_product_resize(tv_resize *resize, const tv_block_matrix *matrix, int64_t rows);
// `gemm` is in float32, has plain rows, and lacks its B.
void tv_block_product_run(const tv_call *call, const tv_block_matrix *matrix, const tv_gemm *gemm);
