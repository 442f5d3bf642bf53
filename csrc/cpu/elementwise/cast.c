// Cast, CastLike and BitCast.
#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "cpu/common/convert.h"
#include "cpu/common/family.h"
#include "tensor/minifloat.h"
#include "tensor/walk.h"

typedef struct cast_plan {
  tv_dtype from;
  tv_dtype to;
  bool saturate;
  double round_up_above;  // For float8_e8m0fnu: the significand in [0.5, 1) past which a value rounds up.
} cast_plan;

static bool casts_text(const tv_node *node) {
  const tv_value *output = tv_node_output(node, 0);
  return output &&
         (output->fact.type.dtype == TV_STRING) != (node->inputs[0].value->fact.type.dtype == TV_STRING);
}

static double rounding_threshold(const tv_node *node) {
  if (tv_node_text_is(node, "round_mode", "nearest")) {
    return nextafter(0.75, 0);
  }
  return tv_node_text_is(node, "round_mode", "down") ? 1 : 0.5;
}

static void make_view(tv_resize *resize) {
  memcpy(resize->outputs[0]->strides, resize->inputs[0]->strides, sizeof resize->inputs[0]->strides);
  tv_resize_view(resize, 0, 0, 0);
}

static tv_status resize_cast(tv_resize *resize) {
  cast_plan *plan = resize->plan;
  *plan = (cast_plan){resize->inputs[0]->dtype, resize->outputs[0]->dtype,
                      tv_node_int(resize->node, "saturate") != 0, rounding_threshold(resize->node)};
  if (plan->from == plan->to) {
    make_view(resize);
  } else {
    tv_tensor_set_order(resize->outputs[0], tv_tensor_order(resize->inputs[0]));
  }
  return TV_OK;
}

static uint8_t encode_exponent(const cast_plan *plan, double x) {
  enum { BIAS = 127, LARGEST = 254, NOT_A_NUMBER = 255 };
  if (isnan(x)) {
    return NOT_A_NUMBER;
  }
  int exponent = 0;
  int64_t code = x == 0 ? 0 : NOT_A_NUMBER;
  if (x != 0 && isfinite(x)) {
    const bool up = frexp(fabs(x), &exponent) > plan->round_up_above;
    code = tv_max(exponent - 1 + up + BIAS, 0);
  }
  return (uint8_t)tv_min(code, plan->saturate ? LARGEST : NOT_A_NUMBER);
}

static bool saturates(const cast_plan *plan) {
  return plan->saturate && tv_dtypes_have(TV_FLOAT8S, plan->to);
}

// ONNX leaves open what a float becomes that such an integer cannot hold. As in ml_dtypes, it is zero.
static bool truncates_to_sub_byte(const cast_plan *plan) {
  return tv_dtype_is_float(plan->from) && tv_dtype_is_integer(plan->to) && tv_dtype_bits(plan->to) < CHAR_BIT;
}

// Whether the cast is other than tv_dtype_convert's.
static bool rounds_specially(const cast_plan *plan) {
  return plan->to == TV_FLOAT8E8M0 || saturates(plan) || truncates_to_sub_byte(plan);
}

// May change `values`.
static void narrow_doubles(const cast_plan *plan, int64_t count, double *values, void *target) {
  if (plan->to == TV_FLOAT8E8M0) {
    for (int64_t i = 0; i < count; i++) {
      ((uint8_t *)target)[i] = encode_exponent(plan, values[i]);
    }
    return;
  }
  if (truncates_to_sub_byte(plan)) {
    const double span = 1 << tv_dtype_bits(plan->to);
    const double lowest = tv_dtype_is_signed(plan->to) ? -span / 2 : 0;
    for (int64_t i = 0; i < count; i++) {
      values[i] = values[i] > lowest - 1 && values[i] < lowest + span ? values[i] : 0;
    }
  } else if (saturates(plan)) {
    const double largest = tv_minifloat_largest(plan->to);
    for (int64_t i = 0; i < count; i++) {
      values[i] = fabs(values[i]) > largest ? copysign(largest, values[i]) : values[i];
    }
  }
  tv_dtype_convert(count, TV_FLOAT64, values, 1, plan->to, target, 1);
}

static void cast_to_bytes(void *context, int64_t count, void *const *data, const int64_t *strides) {
  enum { CHUNK = 256 };
  const cast_plan *plan = context;
  const int64_t step = strides[1] * (int64_t)tv_dtype_size(plan->from);
  for (int64_t done = 0; done < count; done += CHUNK) {
    double values[CHUNK];
    const int64_t chunk = tv_min(count - done, CHUNK);
    tv_dtype_convert(chunk, plan->from, (char *)data[1] + done * step, strides[1], TV_FLOAT64, values, 1);
    narrow_doubles(plan, chunk, values, (uint8_t *)data[0] + done);
  }
}

static void walk_rows(const tv_call *call, int64_t cost, tv_walk_row row) {
  tv_walk walk;
  tv_walk_init(&walk, (const tv_tensor *[]){call->outputs[0], call->inputs[0]}, 2);
  tv_walk_run(&walk, (void *[]){call->outputs[0]->data, call->inputs[0]->data}, call->team, cost, row,
              (void *)call->plan);
}

static tv_status run_cast(const tv_call *call) {
  enum { ENCODING_COST = 32 };
  if (rounds_specially(call->plan)) {
    walk_rows(call, ENCODING_COST, cast_to_bytes);
  } else {
    tv_cpu_copy(call->inputs[0], call->outputs[0], call->team);
  }
  return TV_OK;
}

// Floats get eight digits and these spellings, as in ONNX Runtime: models look the results up in tables.
static tv_phrase spell(tv_dtype dtype, const void *element) {
  if (dtype == TV_UINT64) {
    return tv_phrase_format("%" PRIu64, *(const uint64_t *)element);
  }
  if (!tv_dtype_is_float(dtype)) {
    int64_t integer = 0;
    tv_dtype_convert(1, dtype, element, 1, TV_INT64, &integer, 1);
    return tv_phrase_format("%" PRId64, integer);
  }
  double number = 0;
  tv_dtype_convert(1, dtype, element, 1, TV_FLOAT64, &number, 1);
  if (isnan(number)) {
    return tv_phrase_format("NaN");
  }
  return isinf(number) ? tv_phrase_format("%sINF", number < 0 ? "-" : "") : tv_phrase_format("%.8g", number);
}

static bool is_read_whole(const tv_string *text, const char *end) {
  const bool advanced = end != text->bytes;
  while (isspace((unsigned char)*end)) {
    end++;
  }
  return advanced && end == text->bytes + text->length;
}

static tv_status parse(const cast_plan *plan, const tv_string *text, void *target) {
  char *end = NULL;
  if (text && tv_dtype_is_integer(plan->to)) {
    errno = 0;
    const uint64_t integer = strtoull(text->bytes, &end, 10);
    if (errno == 0 && is_read_whole(text, end)) {
      tv_dtype_convert(1, TV_UINT64, &integer, 1, plan->to, target, 1);
      return TV_OK;
    }
  }
  double number = text ? tv_read_number(text->bytes, &end) : 0;
  const bool fits = !tv_dtype_is_integer(plan->to) || fabs(number) < 0x1p63;
  if (!text || !is_read_whole(text, end) || !fits) {
    return tv_fail(TV_RUN_ERROR, "cannot read the string '%.60s' as %s", text ? text->bytes : "",
                   tv_dtype_name(plan->to));
  }
  narrow_doubles(plan, 1, &number, target);
  return TV_OK;
}

static tv_status cast_text(const tv_call *call, const void *source, void *target) {
  const cast_plan *plan = call->plan;
  if (plan->from == TV_STRING) {
    return parse(plan, *(const tv_string *const *)source, target);
  }
  const tv_phrase phrase = spell(plan->from, source);
  const tv_string *text = tv_string_create(call->strings, phrase.text, strlen(phrase.text));
  *(const tv_string **)target = text;
  return text ? TV_OK : tv_out_of_memory();
}

static tv_status run_cast_text(const tv_call *call) {
  enum { TEXT_COST = 128 };
  const cast_plan *plan = call->plan;
  const char *source = call->inputs[0]->data;
  char *target = call->outputs[0]->data;
  tv_status status = TV_OK;
  tv_pace pace = {.team = call->team};
  for (int64_t left = tv_tensor_count(call->outputs[0]); !status && left > 0; left--) {
    const tv_string *text = plan->from == TV_STRING ? *(const tv_string *const *)source : NULL;
    if (tv_pace_stops(&pace, TEXT_COST + (text ? (int64_t)text->length : 0))) {
      break;
    }
    status = cast_text(call, source, target);
    source += tv_dtype_size(plan->from);
    target += tv_dtype_size(plan->to);
  }
  return status;
}

// A bool must be 0 or 1, and a view must be aligned to its type, which a pair of floats need not be.
static tv_status resize_bit_cast(tv_resize *resize) {
  if (resize->outputs[0]->dtype != TV_BOOL && resize->inputs[0]->dtype != TV_COMPLEX64) {
    make_view(resize);
  }
  return TV_OK;
}

static tv_status run_bit_cast(const tv_call *call) {
  tv_tensor source = *call->inputs[0];
  source.dtype = call->outputs[0]->dtype == TV_BOOL ? TV_UINT8 : call->outputs[0]->dtype;
  tv_tensor_copy(&source, call->outputs[0], call->team);
  return TV_OK;
}

#define CAST_KERNELS(name)                                                                                \
  {.op = (name),                                                                                          \
   .supports = casts_text,                                                                                \
   .plan_size = sizeof(cast_plan),                                                                        \
   .resize = resize_cast,                                                                                 \
   .run = run_cast_text},                                                                                 \
  {                                                                                                       \
    .op = (name), .strided_inputs = TV_ALL_INPUTS, .plan_size = sizeof(cast_plan), .resize = resize_cast, \
    .run = run_cast                                                                                       \
  }

static const tv_kernel kernels[] = {
    CAST_KERNELS("Cast"),
    CAST_KERNELS("CastLike"),
    {.op = "BitCast", .strided_inputs = TV_ALL_INPUTS, .resize = resize_bit_cast, .run = run_bit_cast},
};

TV_DEFINE_KERNELS(cast, kernels);
