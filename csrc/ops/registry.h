// This folder says what each operator is: its inputs, outputs and attributes, and the inference of its types
// and shapes. The code that computes it is in cpu/ and opencl/. Start with pad.c, which is a typical family
// of operators. families.def lists the families, and formula.c has the meaning of every elementwise operator.
//
// This file finds prototypes.
#pragma once

#include "graph/op.h"

typedef struct tv_op_family {
  const tv_op *ops;
  size_t count;
} tv_op_family;

#define TV_FAMILY(name) extern const tv_op_family tv_##name##_ops;
#include "ops/families.def"
#undef TV_FAMILY

// Ends a family's file: TV_DEFINE_OPS(pooling, ops), for `static const tv_op ops[]`.
#define TV_DEFINE_OPS(name, list) \
  const tv_op_family tv_##name##_ops = {(list), sizeof(list) / sizeof((list)[0])}

// The prototype in force at `opset`, a user's (custom.h), or NULL. `domain` may be NULL, "" or "ai.onnx" for
// the default one.
const tv_op *tv_registry_find(const char *domain, const char *name, int opset);
// Whether a built-in operator has that domain and name, at any opset. A user's never has.
bool tv_registry_is_built_in(const tv_op *op);
// All built-in prototypes, by domain, name and opset.
size_t tv_registry_count(void);
const tv_op *tv_registry_get(size_t index);
