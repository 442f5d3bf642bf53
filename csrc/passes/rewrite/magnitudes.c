#include "passes/rewrite/magnitudes.h"

#include <float.h>

#include "passes/rewrite/query.h"

// A sum that starts from such an offset is rounded to no more than 2^-16 at each step.
#define MAX_OFFSET 256
// Training leaves such crumbs in place of zeros. If they underflow, a term changes by less than 2^-149 times
// its input.
#define CRUMB 0x1p-100

tv_contents tv_value_contents(tv_edit *edit, const tv_value *value) {
  tv_contents contents = tv_contents_of(0);
  tv_tensor data = {0};
  if (value == NULL) {
    return contents;
  }
  if (tv_value_constant(value) == NULL || !tv_edit_check(edit, tv_constant_load(value->constant, &data))) {
    return (tv_contents){{DBL_MIN, INFINITY}, NAN, false};
  }
  const int64_t count = tv_tensor_count(&data);
  contents.leading = count > 0 ? tv_tensor_get_float(&data, 0) : 0;
  if (data.dtype == TV_FLOAT32) {
    contents.magnitudes = tv_find_magnitudes(data.data, count);
    contents.scaled_integers = tv_are_scaled_integers(data.data, count);
  }
  for (int64_t index = 0; data.dtype != TV_FLOAT32 && index < count; index++) {
    contents.magnitudes =
        tv_join_magnitudes(contents.magnitudes, tv_magnitudes_of(tv_tensor_get_float(&data, index)));
  }
  tv_tensor_release(&data);
  return contents;
}

bool tv_can_merge_factors(tv_magnitudes first, tv_magnitudes second, tv_dtype dtype) {
  const double lowest = dtype == TV_FLOAT16 ? 0x1p-14 : FLT_MIN;
  const double highest = dtype == TV_FLOAT16 ? 0x1p15 : 0x1p127;
  const double least = first.largest > CRUMB / FLT_EPSILON ? fmax(first.least, CRUMB) : first.least;
  return second.largest <= TV_MAX_MOVED_FACTOR && first.largest * second.largest <= highest &&
         least * second.least >= lowest;
}

bool tv_can_move_offset(tv_magnitudes offset) {
  return offset.largest <= MAX_OFFSET;
}

bool tv_can_merge_offsets(tv_contents first, tv_contents second, bool subtracts) {
  const bool cancel = first.magnitudes.largest > 0 && first.magnitudes.largest == second.magnitudes.largest &&
                      first.leading == (subtracts ? second.leading : -second.leading);
  return tv_can_move_offset(first.magnitudes) && tv_can_move_offset(second.magnitudes) && !cancel;
}
