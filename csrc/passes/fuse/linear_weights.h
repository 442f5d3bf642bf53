// Arithmetic on a product's results that can be done once, on its weights and bias.
#pragma once

#include "passes/fuse/linear.h"
#include "passes/rewrite/magnitudes.h"

// Whether they are constants of float32, and one axis of the weights runs over the channels.
bool tv_linear_has_constants(const tv_linear *product);
// Whether the weights are also stored so. Changed weights are rounded again, which no narrower type can
// afford.
bool tv_linear_can_change_weights(const tv_linear *product);

// Whether it is a finite constant, and no zero if it divides.
bool tv_is_safe_factor(const tv_value *factor, bool divides);
// Of what it multiplies by.
tv_magnitudes tv_factor_magnitudes(tv_edit *edit, const tv_value *factor, bool divides);

// Whether the weights can change, or are in blocks whose scales can, and whether they and their bias stay in
// range under such factors. Weights that are whole numbers, whose sums may be exact, take only a power of
// two.
bool tv_linear_can_scale(tv_edit *edit, const tv_linear *product, tv_magnitudes factors);
bool tv_is_power_of_two(tv_magnitudes factors);

// A constant that varies by channel at most, as a vector with an element for each.
tv_value *tv_linear_vector(tv_edit *edit, const tv_linear *product, tv_value *value);
// The vectors have an element for each channel. `op` is Mul or Div.
void tv_linear_scale(tv_edit *edit, tv_linear *product, const char *op, tv_value *vector);
void tv_linear_shift(tv_edit *edit, tv_linear *product, tv_value *vector);

// For a BatchNormalization of the product's channels.
bool tv_linear_fits_norm(const tv_linear *product, const tv_node *norm);
// Of the factors that such a norm applies; infinite if its offset would overflow.
tv_magnitudes tv_norm_factors(const tv_node *norm);
tv_value *tv_norm_add_factors(tv_edit *edit, const tv_node *norm);  // Those themselves.
void tv_linear_fold_norm(tv_edit *edit, tv_linear *product, const tv_node *norm);
