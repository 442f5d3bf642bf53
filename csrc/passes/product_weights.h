// Arithmetic on a product's results that can be done once, on its weights and bias.
#pragma once

#include "passes/product.h"

// Whether they are constants of float32. Changed weights are rounded again, which no narrower type can
// afford.
bool tv_product_can_change_weights(const tv_product *product);

// Whether it is a finite constant, and no zero if it divides. Multiplying a sum by zero or infinity is not
// the same as multiplying its terms, once those overflow.
bool tv_is_safe_factor(const tv_value *factor, bool divides);

// The vectors have an element for each channel. `op` is Mul or Div.
void tv_product_scale(tv_edit *edit, tv_product *product, const char *op, tv_value *vector);
void tv_product_shift(tv_edit *edit, tv_product *product, tv_value *vector);

// For a BatchNormalization of the product's channels.
bool tv_product_fits_norm(const tv_product *product, const tv_node *norm);
void tv_product_fold_norm(tv_edit *edit, tv_product *product, const tv_node *norm);
