#include "cpu/recurrent/recurrent_cell.h"

#include <string.h>

#include "cpu/common/real.h"
#include "cpu/micro/activation.h"

// The gates, in ONNX's order. The peepholes have the first three of an LSTM's.
enum { INPUT_GATE, OUTPUT_GATE, FORGET_GATE, CELL_GATE };
enum { UPDATE_GATE, RESET_GATE, NEW_GATE };

static void *part_of(const tv_cell_setting *setting, const void *row, int gate) {
  return tv_real_address(row, setting->dtype, gate * setting->hidden);
}

// y = c + sign * a * b, over one gate. Without `b` the factor is 1, and without `c` the addend is 0.
__attribute__((nonnull(2, 5))) static void multiply_add(const tv_cell_setting *setting, void *y,
                                                        const void *c, float sign, const void *a,
                                                        const void *b) {
  typedef float four __attribute__((vector_size(16), aligned(4), may_alias));
  const tv_dtype dtype = setting->dtype;
  const int64_t fours = dtype == TV_FLOAT32 ? setting->hidden / 4 : 0;
  for (int64_t i = 0; i < fours; i++) {
    four result = sign * ((const four *)a)[i];
    if (b != NULL) {
      result *= ((const four *)b)[i];
    }
    if (c != NULL) {
      result += ((const four *)c)[i];
    }
    ((four *)y)[i] = result;
  }
  for (int64_t i = 4 * fours; i < setting->hidden; i++) {
    const double product = sign * tv_real_load(a, dtype, i) * (b != NULL ? tv_real_load(b, dtype, i) : 1);
    tv_real_store(y, dtype, i, c != NULL ? tv_real_load(c, dtype, i) + product : product);
  }
}

static double rare_function(tv_gate_function function, double x) {
  switch (function.kind) {
    case TV_GATE_AFFINE:
      return function.alpha * x + function.beta;
    case TV_GATE_THRESHOLDED_RELU:
      return x > function.alpha ? x : 0;
    case TV_GATE_SCALED_TANH:
      return function.alpha * tanh(function.beta * x);
    case TV_GATE_ELU:
      return x < 0 ? function.alpha * expm1(x) : x;
    case TV_GATE_SOFTSIGN:
      return x / (1 + fabs(x));
    default:
      return fmax(x, 0) + log1p(exp(-fabs(x)));
  }
}

static void apply(const tv_cell_setting *setting, int which, const void *x, void *y) {
  static const tv_activation_kind common[] = {TV_ACTIVATION_SIGMOID, TV_ACTIVATION_TANH, TV_ACTIVATION_RELU,
                                              TV_ACTIVATION_LEAKY_RELU, TV_ACTIVATION_HARD_SIGMOID};
  const tv_gate_function function = setting->functions[which];
  const bool is_common = function.kind <= TV_GATE_HARD_SIGMOID;
  const tv_activation activation = {is_common ? common[function.kind] : TV_ACTIVATION_NONE, function.alpha,
                                    function.beta};
  if (is_common && setting->dtype == TV_FLOAT32) {
    tv_micro_get()->activation->apply(&activation, x, y, setting->hidden);
    return;
  }
  for (int64_t i = 0; i < setting->hidden; i++) {
    const double value = tv_real_load(x, setting->dtype, i);
    tv_real_store(y, setting->dtype, i,
                  is_common ? tv_activation_apply(activation, value) : rare_function(function, value));
  }
}

// Completes a gate in place, and returns it.
static void *open_gate(const tv_cell_setting *setting, const tv_cell_row *row, int gate, int function) {
  void *sums = part_of(setting, row->gates, gate);
  multiply_add(setting, sums, sums, 1, part_of(setting, row->inputs, gate), NULL);
  if (setting->peepholes != NULL && gate != CELL_GATE) {
    multiply_add(setting, sums, sums, 1, part_of(setting, setting->peepholes, gate), row->c);
  }
  const tv_activation clip = {TV_ACTIVATION_CLIP, -setting->clip, setting->clip};
  for (int64_t i = 0; !isinf(setting->clip) && i < setting->hidden; i++) {
    tv_real_store(sums, setting->dtype, i, tv_activation_apply(clip, tv_real_load(sums, setting->dtype, i)));
  }
  apply(setting, function, sums, sums);
  return sums;
}

void tv_cell_plain(const tv_cell_setting *setting, const tv_cell_row *row) {
  memcpy(row->h, open_gate(setting, row, 0, 0), (size_t)setting->hidden * tv_dtype_size(setting->dtype));
}

void tv_cell_lstm(const tv_cell_setting *setting, const tv_cell_row *row) {
  const void *input = open_gate(setting, row, INPUT_GATE, 0);
  if (setting->couples_gates) {
    multiply_add(setting, row->c, row->c, -1, input, row->c);
  } else {
    multiply_add(setting, row->c, NULL, 1, open_gate(setting, row, FORGET_GATE, 0), row->c);
  }
  multiply_add(setting, row->c, row->c, 1, input, open_gate(setting, row, CELL_GATE, 1));
  apply(setting, 2, row->c, row->h);
  multiply_add(setting, row->h, NULL, 1, open_gate(setting, row, OUTPUT_GATE, 0), row->h);
}

void tv_cell_gru_gates(const tv_cell_setting *setting, const tv_cell_row *row) {
  open_gate(setting, row, UPDATE_GATE, 0);
  multiply_add(setting, row->c, NULL, 1, open_gate(setting, row, RESET_GATE, 0), row->h);
}

void tv_cell_gru_update(const tv_cell_setting *setting, const tv_cell_row *row, bool resets) {
  void *fresh = part_of(setting, row->gates, NEW_GATE);
  if (resets) {
    multiply_add(setting, fresh, NULL, 1, part_of(setting, row->gates, RESET_GATE), fresh);
  }
  open_gate(setting, row, NEW_GATE, 1);
  // In this order a gate of 1 keeps the state exactly, however small that is beside the new value.
  const void *update = part_of(setting, row->gates, UPDATE_GATE);
  multiply_add(setting, fresh, fresh, -1, update, fresh);
  multiply_add(setting, row->h, fresh, 1, update, row->h);
}
