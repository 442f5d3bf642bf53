// One step of one sequence through an LSTM, GRU or RNN cell, between the matrix products.
#pragma once

#include "ops/recurrent.h"

typedef struct tv_cell_setting {
  tv_dtype dtype;  // float32 or float64
  int64_t hidden;
  const tv_gate_function *functions;
  float clip;  // Infinite if there is none.
  bool couples_gates;
  const void *peepholes;  // Or NULL.
} tv_cell_setting;

// `inputs` is the input's share of all gates, and `gates` the state's, which is overwritten.
typedef struct tv_cell_row {
  const void *inputs;
  void *gates;
  void *h;
  void *c;  // For a GRU: the state after the reset gate.
} tv_cell_row;

void tv_cell_plain(const tv_cell_setting *setting, const tv_cell_row *row);
void tv_cell_lstm(const tv_cell_setting *setting, const tv_cell_row *row);
// A GRU has two halves. The first needs only two gates, and leaves the reset state in `c`. The second needs
// the third gate too, which `resets` says is still to be reset.
void tv_cell_gru_gates(const tv_cell_setting *setting, const tv_cell_row *row);
void tv_cell_gru_update(const tv_cell_setting *setting, const tv_cell_row *row, bool resets);
