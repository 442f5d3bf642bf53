#include "passes/fuse/linear_weights.h"

#include <float.h>

#include "passes/rewrite/query.h"
#include "tensor/encoded_scale.h"

// The inputs of a BatchNormalization.
enum { SCALE = 1, OFFSET, MEAN, VARIANCE };

bool tv_linear_has_constants(const tv_linear *product) {
  return product->weight_axis >= 0 && tv_value_constant(product->weights) != NULL &&
         tv_value_dtype(product->weights) == TV_FLOAT32 &&
         (product->bias == NULL || tv_value_constant(product->bias) != NULL);
}

bool tv_linear_can_change_weights(const tv_linear *product) {
  return tv_linear_has_constants(product) && !tv_constant_stays_narrow(product->weights->constant);
}

static bool takes_factors(const tv_linear *product) {
  return tv_linear_can_change_weights(product) ||
         (tv_linear_has_constants(product) &&
          tv_constant_can_scale_along(product->weights->constant, product->weight_axis));
}

bool tv_is_safe_factor(const tv_value *factor, bool divides) {
  const tv_tensor *data = factor != NULL ? factor->fact.data : NULL;
  for (int64_t index = 0; data != NULL && index < tv_tensor_count(data); index++) {
    const double number = tv_tensor_get_float(data, index);
    if (!isfinite(number) || (divides && number == 0)) {
      return false;
    }
  }
  return data != NULL;
}

tv_magnitudes tv_factor_magnitudes(tv_edit *edit, const tv_value *factor, bool divides) {
  const tv_magnitudes given = tv_value_magnitudes(edit, factor);
  return divides ? (tv_magnitudes){1 / given.largest, 1 / given.least} : given;
}

bool tv_is_power_of_two(tv_magnitudes factors) {
  int exponent = 0;
  return factors.least == factors.largest && frexp(factors.largest, &exponent) == 0.5;
}

bool tv_linear_can_scale(tv_edit *edit, const tv_linear *product, tv_magnitudes factors) {
  if (!takes_factors(product)) {
    return false;
  }
  const tv_contents weights = tv_value_contents(edit, product->weights);
  return tv_can_merge_factors(weights.magnitudes, factors, TV_FLOAT32) &&
         tv_can_move_offset(tv_value_magnitudes(edit, product->bias)) &&
         (!weights.scaled_integers || tv_is_power_of_two(factors));
}

tv_value *tv_linear_vector(tv_edit *edit, const tv_linear *product, tv_value *value) {
  const tv_shape flat = {.rank = 1, .dims = {tv_dim_of(tv_fact_count(&value->fact))}};
  tv_value *vector = tv_edit_reshape(edit, value, &flat);
  if (tv_dim_is(flat.dims[0], product->channels)) {
    return vector;
  }
  return TV_ADD(edit, "Expand", {vector, tv_edit_ints(edit, &product->channels, 1)});
}

void tv_linear_scale(tv_edit *edit, tv_linear *product, const char *op, tv_value *vector) {
  tv_shape along_weights = {.rank = tv_value_shape(product->weights)->rank};
  for (int axis = 0; axis < along_weights.rank; axis++) {
    along_weights.dims[axis] = tv_dim_of(axis == product->weight_axis ? product->channels : 1);
  }
  product->weights = TV_ADD(edit, op, {product->weights, tv_edit_reshape(edit, vector, &along_weights)});
  product->bias = product->bias != NULL ? TV_ADD(edit, op, {product->bias, vector}) : NULL;
}

void tv_linear_shift(tv_edit *edit, tv_linear *product, tv_value *vector) {
  product->bias = product->bias != NULL ? TV_ADD(edit, "Add", {product->bias, vector}) : vector;
}

bool tv_linear_fits_norm(const tv_linear *product, const tv_node *norm) {
  for (int input = SCALE; input <= VARIANCE; input++) {
    const tv_value *vector = tv_node_input(norm, input);
    if (tv_value_constant(vector) == NULL || tv_value_dtype(vector) != TV_FLOAT32 ||
        tv_value_shape(vector)->rank != 1 || tv_fact_count(&vector->fact) != product->channels ||
        !tv_is_safe_factor(vector, false)) {
      return false;
    }
  }
  const tv_tensor *variance = tv_node_input(norm, VARIANCE)->fact.data;
  for (int64_t channel = 0; channel < product->channels; channel++) {
    if (!(tv_tensor_get_float(variance, channel) + tv_node_float(norm, "epsilon") > 0)) {
      return false;
    }
  }
  return product->channel_axis == 1 && norm->output_count == 1 && tv_node_int(norm, "training_mode") == 0;
}

tv_magnitudes tv_norm_factors(const tv_node *norm) {
  tv_magnitudes factors = tv_magnitudes_of(0);
  for (int64_t channel = 0; channel < tv_fact_count(&tv_node_input(norm, SCALE)->fact); channel++) {
    double numbers[VARIANCE + 1];
    for (int input = SCALE; input <= VARIANCE; input++) {
      numbers[input] = tv_tensor_get_float(tv_node_input(norm, input)->fact.data, channel);
    }
    const double factor = numbers[SCALE] / sqrt(numbers[VARIANCE] + tv_node_float(norm, "epsilon"));
    const bool overflows = fabs(numbers[MEAN] * factor) + fabs(numbers[OFFSET]) > FLT_MAX / 2;
    factors = tv_join_magnitudes(factors, tv_magnitudes_of(overflows ? INFINITY : factor));
  }
  return factors;
}

tv_value *tv_norm_add_factors(tv_edit *edit, const tv_node *norm) {
  tv_value *epsilon = tv_edit_scalar(edit, TV_FLOAT32, tv_node_float(norm, "epsilon"));
  tv_value *deviation = TV_ADD(edit, "Sqrt", {TV_ADD(edit, "Add", {tv_node_input(norm, VARIANCE), epsilon})});
  return TV_ADD(edit, "Div", {tv_node_input(norm, SCALE), deviation});
}

void tv_linear_fold_norm(tv_edit *edit, tv_linear *product, const tv_node *norm) {
  tv_linear_shift(edit, product, TV_ADD(edit, "Neg", {tv_node_input(norm, MEAN)}));
  tv_linear_scale(edit, product, "Mul", tv_norm_add_factors(edit, norm));
  tv_linear_shift(edit, product, tv_node_input(norm, OFFSET));
}
