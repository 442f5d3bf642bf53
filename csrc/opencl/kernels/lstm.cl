// A whole LSTM in one launch. A group takes one sequence in one direction through all its steps, with the
// state in local memory, and a work-item for each unit. HIDDEN bounds the number of units.
//
// Weights are (directions, inputs or hidden, 4 * hidden), so that neighbouring units read neighbouring weights.

enum { INPUT_GATE, OUTPUT_GATE, FORGET_GATE, CELL_GATE, GATES };

#define SIGMOID(x) ACTIVATE_SIGMOID(x, 0, 0)

kernel void run(tv_cl_lstm_arguments lstm, OPERAND(STORED, y), OPERAND(STORED, last_h), OPERAND(STORED, last_c),
                OPERAND(const STORED, x), OPERAND(const STORED, w), OPERAND(const STORED, r),
                OPERAND(const STORED, bias), OPERAND(const STORED, first_h), OPERAND(const STORED, first_c)) {
  local float h[2][HIDDEN];
  local float c[HIDDEN];
  const int direction = get_group_id(0) / lstm.batch;
  const int sequence = get_group_id(0) % lstm.batch;
  const int state = get_group_id(0) * lstm.hidden;
  const int width = GATES * lstm.hidden;
  w += w_start + direction * lstm.inputs * width;
  r += r_start + direction * lstm.hidden * width;

  for (int unit = get_local_id(0); unit < lstm.hidden; unit += get_local_size(0)) {
    h[0][unit] = first_h_start >= 0 ? LOAD(first_h, first_h_start + state + unit) : 0;
    c[unit] = first_c_start >= 0 ? LOAD(first_c, first_c_start + state + unit) : 0;
  }
  for (int step = 0; step < lstm.steps; step++) {
    const int time = lstm.reverse && direction == lstm.directions - 1 ? lstm.steps - 1 - step : step;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int unit = get_local_id(0); unit < lstm.hidden; unit += get_local_size(0)) {
      float gates[GATES];
      for (int gate = 0; gate < GATES; gate++) {
        const int column = gate * lstm.hidden + unit;
        const int biases = bias_start + direction * 2 * width + column;
        float sum = bias_start >= 0 ? LOAD(bias, biases) + LOAD(bias, biases + width) : 0;
        for (int index = 0; index < lstm.inputs; index++) {
          sum += LOAD(x, x_start + (time * lstm.batch + sequence) * lstm.inputs + index) *
                 LOAD(w, index * width + column);
        }
        for (int index = 0; index < lstm.hidden; index++) {
          sum += h[step % 2][index] * LOAD(r, index * width + column);
        }
        gates[gate] = sum;
      }
      c[unit] = SIGMOID(gates[FORGET_GATE]) * c[unit] + SIGMOID(gates[INPUT_GATE]) * tanh(gates[CELL_GATE]);
      const float result = SIGMOID(gates[OUTPUT_GATE]) * tanh(c[unit]);
      h[1 - step % 2][unit] = result;
      if (y_start >= 0) {
        STORE(y, y_start + time * lstm.directions * lstm.batch * lstm.hidden + state + unit, result);
      }
    }
  }
  for (int unit = get_local_id(0); unit < lstm.hidden; unit += get_local_size(0)) {
    if (last_h_start >= 0) {
      STORE(last_h, last_h_start + state + unit, h[lstm.steps % 2][unit]);
    }
    if (last_c_start >= 0) {
      STORE(last_c, last_c_start + state + unit, c[unit]);
    }
  }
}
