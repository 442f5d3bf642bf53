// A plugin that uses every function of the host.
#include <stdlib.h>
#include <string.h>
#include <tolva/plugin.h>

static const tolva_host *host;

// For the test to read: calls of init, prepare, resize and free.
__attribute__((visibility("default"))) int stages[4];

static tolva_result infer_row_sum(tolva_context *context) {
  const int64_t axis = -1;
  tolva_shape shapes[2] = {host->input(context, 0)->shape, {.rank = 0}};
  if (host->reduce(context, &shapes[0], &axis, 1, 0, 0, 2, &shapes[0]) ||
      host->broadcast(context, shapes, 2, 0, &shapes[0]) ||
      host->expand_to_format(context, &shapes[0], host->attribute(context, "format")->text, &shapes[0])) {
    return TOLVA_FAILED;
  }
  return host->set_output(context, 0, host->input(context, 0)->dtype, &shapes[0]);
}

typedef struct row_sum {
  float scale;
  int64_t width;
  const float *input;
  float *output;
  double *totals;  // One for each worker.
} row_sum;

static tolva_result init_row_sum(tolva_context *context, void **out_instance) {
  stages[0]++;
  *out_instance = calloc(1, sizeof(row_sum));
  return *out_instance ? TOLVA_OK : host->fail(context, "out of memory");
}

static tolva_result prepare_row_sum(tolva_context *context, void *instance) {
  stages[1]++;
  ((row_sum *)instance)->scale = host->attribute(context, "scale")->number;
  return ((row_sum *)instance)->scale != 0 ? TOLVA_OK : host->fail(context, "a scale of %d is useless", 0);
}

static tolva_result resize_row_sum(tolva_context *context, void *instance) {
  stages[2]++;
  const tolva_shape *shape = &host->input(context, 0)->shape;
  ((row_sum *)instance)->width = shape->dims[shape->rank - 1];
  return TOLVA_OK;
}

static void sum_row(void *instance, int64_t row, int32_t worker) {
  row_sum *self = instance;
  self->totals[worker] = 0;
  for (int64_t column = 0; column < self->width; column++) {
    self->totals[worker] += self->input[row * self->width + column];
  }
  self->output[row] = (float)self->totals[worker] * self->scale;
}

static tolva_result execute_row_sum(tolva_context *context, void *instance) {
  row_sum *self = instance;
  self->input = host->input(context, 0)->data;
  self->output = host->output(context, 0)->data;
  self->totals = host->scratch(context, (size_t)host->worker_count(context) * sizeof(double));
  if (!self->totals) {
    return TOLVA_FAILED;
  }
  host->parallel_for(context, host->output(context, 0)->count, sum_row, self);
  return TOLVA_OK;
}

static void free_row_sum(void *instance) {
  stages[3]++;
  free(instance);
}

static tolva_result infer_positive(tolva_context *context) {
  return host->set_output(context, 0, TOLVA_FLOAT32, &(tolva_shape){1, {TOLVA_UNKNOWN}});
}

// Its attribute makes it misbehave.
static tolva_result execute_positive(tolva_context *context, void *instance) {
  (void)instance;
  const char *fault = host->attribute(context, "fault")->text;
  if (strcmp(fault, "silent") == 0 || strcmp(fault, "idle") == 0) {
    return strcmp(fault, "silent") == 0 ? TOLVA_FAILED : TOLVA_OK;
  }
  if (strcmp(fault, "misplaced") == 0) {
    return infer_positive(context);
  }
  const tolva_tensor *input = host->input(context, 0);
  const float *values = input->data;
  tolva_shape shape = {strcmp(fault, "rank") == 0 ? 2 : 1, {0}};
  for (int64_t index = 0; index < input->count; index++) {
    shape.dims[0] += values[index] > 0;
  }
  const tolva_tensor *output = host->allocate_output(context, 0, &shape);
  for (int64_t index = 0, kept = 0; output && index < input->count; index++) {
    if (values[index] > 0) {
      ((float *)output->data)[kept++] = values[index];
    }
  }
  return output ? TOLVA_OK : TOLVA_FAILED;
}

static tolva_result parse_total(tolva_context *context) {
  const tolva_attribute *factor = host->attribute(context, "factor");
  if (!factor || factor->type != TOLVA_TENSOR || factor->tensor->dtype != TOLVA_FLOAT64) {
    return host->fail(context, "'factor' must be a tensor of doubles");
  }
  tolva_attribute scale = {.size = sizeof scale, .name = "scale", .type = TOLVA_FLOAT};
  scale.number = (float)*(const double *)factor->tensor->data;
  return host->set_attribute(context, &scale);
}

static tolva_result expand_half_softmax(tolva_context *context) {
  float half = 0.5F;
  tolva_attribute axis = {.size = sizeof axis, .name = "axis", .type = TOLVA_INT, .integer = 0};
  tolva_value factors[] = {
      host->add_node(context, "Softmax", (tolva_value[]){0}, 1, &axis, 1, 1),
      host->add_constant(
          context, &(tolva_tensor){.size = sizeof(tolva_tensor), .dtype = TOLVA_FLOAT32, .data = &half})};
  return host->give_output(context, 0, host->add_node(context, "Mul", factors, 2, NULL, 0, 1));
}

static tolva_result load(const tolva_host *given, tolva_context *context) {
  host = given;
  const tolva_attribute attributes[] = {
      {.size = sizeof(tolva_attribute), .name = "scale", .type = TOLVA_FLOAT, .required = 1},
      {.size = sizeof(tolva_attribute), .name = "format", .type = TOLVA_STRING, .text = "ND"},
      {.size = sizeof(tolva_attribute), .name = "fault", .type = TOLVA_STRING},
  };
  const uint64_t floats = TOLVA_ONLY(TOLVA_FLOAT32) | TOLVA_ONLY(TOLVA_FLOAT64);
  host->register_op(context, &(tolva_op){sizeof(tolva_op), "com.acme::RowSum", "Sums rows.", "x", "y",
                                         &floats, attributes, 2, infer_row_sum});
  host->register_kernel(
      context, &(tolva_kernel){sizeof(tolva_kernel), "com.acme::RowSum", TOLVA_ONLY(TOLVA_FLOAT32), NULL,
                               init_row_sum, prepare_row_sum, resize_row_sum, execute_row_sum, free_row_sum});
  host->register_op(context, &(tolva_op){sizeof(tolva_op), "Positive", NULL, "x mask? rest*", "y", NULL,
                                         attributes + 2, 1, infer_positive});
  // As a plugin from before `free` was added to the struct would.
  host->register_kernel(context, &(tolva_kernel){.size = offsetof(tolva_kernel, free),
                                                 .op = "Positive",
                                                 .execute = execute_positive,
                                                 .free = free_row_sum});
  host->register_adapter(context, &(tolva_adapter){sizeof(tolva_adapter), "com.acme::Total", 1, 2,
                                                   "com.acme::RowSum", parse_total});
  host->register_adapter(context,
                         &(tolva_adapter){sizeof(tolva_adapter), "com.acme::Minus", 0, 0, "Neg", NULL});
  host->register_adapter(context, &(tolva_adapter){sizeof(tolva_adapter), "com.acme::HalfSoftmax", 0, 0, NULL,
                                                   expand_half_softmax});
#ifdef LAST
  LAST;
#endif
  return TOLVA_OK;
}

#ifdef ABI
const tolva_plugin tolva_plugin_entry = {sizeof(tolva_plugin), ABI, load};
#else
TOLVA_PLUGIN(load);
#endif
