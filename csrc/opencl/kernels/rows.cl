// Reductions, softmax and the normalisations. A row is all that is reduced together. Some lanes of a group
// share each row, and combine what they have found through local memory.
//
// The host defines SOFTMAX, LOG_SOFTMAX, NORMALIZE (with or without CENTRED), or else a reduction's START,
// ACCUMULATE(total, x), COMBINE(a, b) and CONCLUDE(total, count).

#define MAX_GROUP_SIZE 64
#define SUM(a, b) ((a) + (b))

enum { Y, X, SCALE, BIAS, OPERAND_COUNT };

// Sets `at` for each of this lane's elements in turn.
#define FOR_EACH_ELEMENT(count)                                                                     \
  for (int index = lane, at[OPERAND_COUNT];                                                          \
       index < length && find_element(&rows.row, index, starts, at, count); index += rows.lanes)

inline bool find_element(const tv_cl_space *row, int index, const int *starts, int *at, int count) {
  for (int operand = 0; operand < count; operand++) {
    at[operand] = starts[operand];
  }
  locate(row, index, at, count);
  return true;
}

// Gives `value` what all the row's lanes make together. The whole group must come here.
#define ACROSS_LANES(value, combine)                                                \
  barrier(CLK_LOCAL_MEM_FENCE);                                                     \
  shared[item] = value;                                                             \
  for (int distance = MAX_GROUP_SIZE / 2; distance > 0; distance /= 2) {            \
    barrier(CLK_LOCAL_MEM_FENCE);                                                   \
    if (lane < distance && lane + distance < rows.lanes) {                          \
      shared[item] = combine(shared[item], shared[item + distance * lane_stride]); \
    }                                                                               \
  }                                                                                 \
  barrier(CLK_LOCAL_MEM_FENCE);                                                     \
  value = shared[item - lane * lane_stride]

kernel void run(tv_cl_rows_arguments rows, OPERAND(STORED, y), OPERAND(const STORED, x),
                OPERAND(const STORED, scale), OPERAND(const STORED, bias)) {
  local float shared[MAX_GROUP_SIZE];
  const int item = get_local_id(0);
  const int rows_per_group = get_local_size(0) / rows.lanes;
  const int lane_stride = rows.lanes_adjacent ? 1 : rows_per_group;
  const int lane = item / lane_stride % rows.lanes;
  const int row = get_group_id(0) * rows_per_group + (rows.lanes_adjacent ? item / rows.lanes : item % rows_per_group);
  const int length = row < rows.rows.count ? rows.row.count : 0;
  int starts[] = {y_start, x_start, scale_start, bias_start};
  locate(&rows.rows, min(row, rows.rows.count - 1), starts, OPERAND_COUNT);

#if defined(SOFTMAX) || defined(LOG_SOFTMAX)
  float peak = -INFINITY;
  FOR_EACH_ELEMENT(2) {
    peak = fmax(peak, LOAD(x, at[X]));
  }
  ACROSS_LANES(peak, fmax);
  float total = 0;
  FOR_EACH_ELEMENT(2) {
    total += exp(LOAD(x, at[X]) - peak);
  }
  ACROSS_LANES(total, SUM);
  FOR_EACH_ELEMENT(2) {
#ifdef SOFTMAX
    STORE(y, at[Y], exp(LOAD(x, at[X]) - peak) / total);
#else
    STORE(y, at[Y], LOAD(x, at[X]) - peak - log(total));
#endif
  }

#elif defined(NORMALIZE)
  float mean = 0;
#ifdef CENTRED
  FOR_EACH_ELEMENT(2) {
    mean += LOAD(x, at[X]);
  }
  ACROSS_LANES(mean, SUM);
  mean /= rows.row.count;
#endif
  float squares = 0;
  FOR_EACH_ELEMENT(2) {
    const float deviation = LOAD(x, at[X]) - mean;
    squares += deviation * deviation;
  }
  ACROSS_LANES(squares, SUM);
  const float factor = rsqrt(squares / rows.row.count + rows.epsilon);
  FOR_EACH_ELEMENT(OPERAND_COUNT) {
    const float scaled = (LOAD(x, at[X]) - mean) * factor * LOAD(scale, at[SCALE]);
    STORE(y, at[Y], scaled + (bias_start >= 0 ? LOAD(bias, at[BIAS]) : 0));
  }

#else
  float total = START;
  FOR_EACH_ELEMENT(2) {
    const float value = LOAD(x, at[X]);
    total = ACCUMULATE(total, value);
  }
  ACROSS_LANES(total, COMBINE);
  if (lane == 0 && row < rows.rows.count) {
    STORE(y, starts[Y], CONCLUDE(total, (float)rows.row.count));
  }
#endif
}
