// A delegate for float32 Neg, and Mul by a constant number. Each value of such a partition is some multiple
// of one of its inputs, so compiling is working out which, and executing is one pass for each output.
#include <stdlib.h>
#include <string.h>
#include <tolva/plugin.h>

enum { MAX_VALUES = 256 };

typedef struct multiple {
  int32_t input;
  float factor;
} multiple;

static const tolva_host *host;

static int32_t supports(tolva_context *context) {
  const tolva_tensor *x = host->input(context, 0);
  const tolva_tensor *factor = host->input(context, 1);
  const char *type = host->op_type(context);
  return x != NULL && x->dtype == TOLVA_FLOAT32 && x->data == NULL &&
         (strcmp(type, "Neg") == 0 ||
          (strcmp(type, "Mul") == 0 && factor->data != NULL && factor->shape.rank == 0));
}

static tolva_result compile(tolva_context *context, void **out_compiled) {
  multiple values[MAX_VALUES];
  while (host->next_node(context)) {
    if (host->output_value(context, 0) >= MAX_VALUES) {
      return host->fail(context, "the partition has more than %d values", MAX_VALUES);
    }
  }
  for (int32_t input = 0; input < host->input_count(context); input++) {
    values[host->input_value(context, input)] = (multiple){input, 1};
  }
  while (host->next_node(context)) {
    const tolva_tensor *factor = host->input(context, 1);
    multiple result = values[host->input_value(context, 0)];
    result.factor *= factor != NULL ? *(const float *)factor->data : -1;
    values[host->output_value(context, 0)] = result;
  }
  multiple *outputs = calloc((size_t)host->output_count(context), sizeof *outputs);
  for (int32_t output = 0; outputs != NULL && output < host->output_count(context); output++) {
    outputs[output] = values[host->output_value(context, output)];
  }
  *out_compiled = outputs;
  return outputs != NULL ? TOLVA_OK : host->fail(context, "out of memory");
}

static tolva_result execute(tolva_context *context, void *compiled) {
  const multiple *outputs = compiled;
  for (int32_t output = 0; output < host->output_count(context); output++) {
    const tolva_tensor *x = host->input(context, outputs[output].input);
    const tolva_tensor *y = host->allocate_output(context, output, &x->shape);
    if (y == NULL) {
      return TOLVA_FAILED;
    }
    for (int64_t index = 0; index < y->count; index++) {
      ((float *)y->data)[index] = ((const float *)x->data)[index] * outputs[output].factor;
    }
  }
  return TOLVA_OK;
}

static tolva_result load(const tolva_host *given, tolva_context *context) {
  const tolva_delegate delegate = {sizeof delegate, "scaling", supports, compile, execute, free};
  host = given;
  return host->register_delegate(context, &delegate);
}

TOLVA_PLUGIN(load);
