// Guesses the sizes that a model's inputs leave dynamic.
//
// Some weights are packed only for known shapes. The converter and the loader make the same guess, so that
// the forms which the one writes into a .tolva file are those that the other takes from it.
#pragma once

#include "runtime/model.h"

// Gives each size that is not known a likely value.
void tv_shape_guess(tv_shape *shape);

// The variant with `choices`, as `variant` is, but for likely shapes. Where those do not work, it is another
// reference to `variant` itself.
TV_MUST_USE tv_status tv_variant_at_likely_shapes(tv_variant *variant, const tv_input_choice *choices,
                                                  tv_variant **out_variant);
