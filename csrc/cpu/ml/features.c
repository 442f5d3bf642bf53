// The operators of ai.onnx.ml that compute on features.
#include <math.h>

#include "base/checked.h"
#include "cpu/common/movement.h"
#include "cpu/common/real.h"
#include "ops/ml.h"

// Numbers pass to and from doubles in pieces of this many, on the stack.
#define PIECE 256

static void *element(const tv_tensor *tensor, int64_t index) {
  return (char *)tensor->data + (size_t)index * tv_dtype_size(tensor->dtype);
}

typedef void (*piece_rule)(const tv_call *call, int64_t first, int64_t count, double *values);

static tv_status map_pieces(const tv_call *call, piece_rule rule) {
  const tv_tensor *input = call->inputs[0];
  const tv_tensor *output = call->outputs[0];
  tv_pace pace = {.team = call->team};
  for (int64_t first = 0; first < tv_tensor_count(input) && !tv_pace_stops(&pace, PIECE); first += PIECE) {
    const int64_t count = tv_min(PIECE, tv_tensor_count(input) - first);
    double values[PIECE];
    tv_dtype_convert(count, input->dtype, element(input, first), 1, TV_FLOAT64, values, 1);
    rule(call, first, count, values);
    tv_dtype_convert(count, TV_FLOAT64, values, 1, output->dtype, element(output, first), 1);
  }
  return TV_OK;
}

static void binarize(const tv_call *call, int64_t first, int64_t count, double *values) {
  (void)first;
  const double threshold = tv_node_float(call->node, "threshold");
  for (int64_t index = 0; index < count; index++) {
    values[index] = values[index] > threshold;
  }
}

static tv_status run_binarizer(const tv_call *call) {
  return map_pieces(call, binarize);
}

// A list of one item for all features, or one for each, repeats along the flat tensor.
static int64_t next_item(int64_t item, int64_t count) {
  return item + 1 < count ? item + 1 : 0;
}

static tv_floats list_or(const tv_node *node, const char *name, const float *fallback) {
  const tv_floats list = tv_node_floats(node, name);
  return list.count > 0 ? list : (tv_floats){fallback, 1};
}

// Unless the input is float64, the difference is rounded to float32: trees were fitted to what that gives.
static void scale(const tv_call *call, int64_t first, int64_t count, double *values) {
  static const float zero = 0;
  static const float one = 1;
  const tv_floats offsets = list_or(call->node, "offset", &zero);
  const tv_floats scales = list_or(call->node, "scale", &one);
  const bool doubles = call->inputs[0]->dtype == TV_FLOAT64;
  int64_t offset = first % offsets.count;
  int64_t factor = first % scales.count;
  for (int64_t index = 0; index < count; index++) {
    const double difference = values[index] - offsets.items[offset];
    values[index] = (doubles ? difference : (float)difference) * scales.items[factor];
    offset = next_item(offset, offsets.count);
    factor = next_item(factor, scales.count);
  }
}

static tv_status run_scaler(const tv_call *call) {
  return map_pieces(call, scale);
}

static void impute(const tv_call *call, int64_t first, int64_t count, double *values) {
  const tv_floats fillers = tv_node_floats(call->node, "imputed_value_floats");
  const double missing = tv_node_float(call->node, "replaced_value_float");
  for (int64_t index = 0; index < count; index++) {
    if (isnan(missing) ? isnan(values[index]) : values[index] == missing) {
      values[index] = fillers.items[(first + index) % fillers.count];
    }
  }
}

static tv_status run_float_imputer(const tv_call *call) {
  return map_pieces(call, impute);
}

static tv_status run_integer_imputer(const tv_call *call) {
  const tv_ints fillers = tv_node_ints(call->node, "imputed_value_int64s");
  const int64_t missing = tv_node_int(call->node, "replaced_value_int64");
  const tv_tensor *input = call->inputs[0];
  tv_pace pace = {.team = call->team};
  for (int64_t first = 0; first < tv_tensor_count(input) && !tv_pace_stops(&pace, PIECE); first += PIECE) {
    const int64_t count = tv_min(PIECE, tv_tensor_count(input) - first);
    int64_t values[PIECE];
    tv_dtype_convert(count, input->dtype, element(input, first), 1, TV_INT64, values, 1);
    for (int64_t index = 0; index < count; index++) {
      values[index] =
          values[index] == missing ? fillers.items[(first + index) % fillers.count] : values[index];
    }
    tv_dtype_convert(count, TV_INT64, values, 1, input->dtype, element(call->outputs[0], first), 1);
  }
  return TV_OK;
}

static tv_status run_normalizer(const tv_call *call) {
  const tv_tensor *input = call->inputs[0];
  const int64_t width = input->dims[input->rank - 1];
  const bool by_maximum = tv_node_text_is(call->node, "norm", "MAX");
  const bool squares = tv_node_text_is(call->node, "norm", "L2");
  tv_pace pace = {.team = call->team};
  for (int64_t first = 0; first < tv_tensor_count(input) && !tv_pace_stops(&pace, 1); first += width) {
    const void *row = element(input, first);
    double norm = by_maximum ? tv_real_load(row, input->dtype, 0) : 0;
    for (int64_t index = 0; index < width && !tv_pace_stops(&pace, 1); index++) {
      const double value = tv_real_load(row, input->dtype, index);
      norm = by_maximum ? fmax(norm, value) : norm + (squares ? value * value : fabs(value));
    }
    norm = squares ? sqrt(norm) : norm;
    float *output = element(call->outputs[0], first);
    for (int64_t index = 0; index < width && !tv_pace_stops(&pace, 1); index++) {
      output[index] = (float)(tv_real_load(row, input->dtype, index) / (norm == 0 ? 1 : norm));
    }
  }
  return TV_OK;
}

static tv_status run_feature_vectorizer(const tv_call *call) {
  const tv_tensor *output = call->outputs[0];
  const tv_ints widths = tv_node_ints(call->node, "inputdimensions");
  tv_fill_with(output, NULL, call->team);
  int64_t first = 0;
  for (int index = 0; index < call->input_count; index++) {
    const int64_t width = tv_tensor_count(call->inputs[index]) / output->dims[0];
    const tv_tensor target = tv_narrowed(output, 1, first, tv_min(width, widths.items[index]));
    tv_tensor source = target;
    source.dtype = call->inputs[index]->dtype;
    source.data = call->inputs[index]->data;
    source.strides[0] = width;
    tv_tensor_copy(&source, &target, call->team);
    first += widths.items[index];
  }
  return TV_OK;
}

#define ML(name) .op = (name), .domain = TV_ML_DOMAIN

static const tv_kernel kernels[] = {
    {ML("Binarizer"), .run = run_binarizer},
    {ML("Scaler"), .run = run_scaler},
    {ML("Imputer"), .dtypes = TV_FLOATS, .run = run_float_imputer},
    {ML("Imputer"), .run = run_integer_imputer},
    {ML("Normalizer"), .run = run_normalizer},
    {ML("FeatureVectorizer"), .run = run_feature_vectorizer},
};

TV_DEFINE_KERNELS(features, kernels);
