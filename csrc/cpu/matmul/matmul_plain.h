// What matmul.c hands to matmul_plain.c: large operands of 16 bits, which that converts a block at a time.
#pragma once

#include "cpu/matmul/batched.h"

// Every operand has the node's own type, and any but A and B is dense.
void tv_matmul_plain_resize(tv_resize *resize, tv_matmul_shape *out_product);
void tv_matmul_plain_run(const tv_call *call, const tv_matmul_shape *product);
