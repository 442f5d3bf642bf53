// What LSTM, GRU and RNN share with their kernel.
#pragma once

#include "graph/infer.h"

enum {
  TV_RECURRENT_X,
  TV_RECURRENT_W,
  TV_RECURRENT_R,
  TV_RECURRENT_B,
  TV_RECURRENT_LENGTHS,
  TV_RECURRENT_H,
  TV_RECURRENT_C,
  TV_RECURRENT_PEEPHOLES
};

// Each is also the cell's number of gates.
typedef enum tv_cell { TV_CELL_PLAIN = 1, TV_CELL_GRU = 3, TV_CELL_LSTM = 4 } tv_cell;

tv_cell tv_recurrent_cell(const tv_node *node);

typedef enum tv_gate_kind {
  TV_GATE_SIGMOID,
  TV_GATE_TANH,
  TV_GATE_RELU,
  TV_GATE_LEAKY_RELU,
  TV_GATE_HARD_SIGMOID,
  TV_GATE_AFFINE,
  TV_GATE_THRESHOLDED_RELU,
  TV_GATE_SCALED_TANH,
  TV_GATE_ELU,
  TV_GATE_SOFTSIGN,
  TV_GATE_SOFTPLUS,
  TV_GATE_KIND_COUNT,
} tv_gate_kind;

typedef struct tv_gate_function {
  tv_gate_kind kind;
  float alpha;
  float beta;
} tv_gate_function;

// ONNX's f, g and h, as far as the cell has them, for each direction.
typedef struct tv_gate_functions {
  tv_gate_function of[2][3];
} tv_gate_functions;

TV_MUST_USE tv_status tv_recurrent_functions(const tv_node *node, tv_gate_functions *out_functions);
// The bound on the gates' inputs. Converters write 0 or -1 for none, which is infinity.
float tv_recurrent_clip(const tv_node *node);
