// Reductions, softmax and the normalisations. A row is all that is reduced together. Some lanes of a group
// share each row, and combine what they have found through local memory.
//
// The host defines SOFTMAX, LOG_SOFTMAX, NORMALIZE (with or without CENTRED), or else a reduction's
// CONCLUDE(total, count), with either the TERM(x) to sum or START and COMBINE(a, b).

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

// Sets `total` to the row's sum of a term, which may read `at`.
#define SUM_ROW(total, term)     \
  do {                           \
    float rest = 0;              \
    total = 0;                   \
    FOR_EACH_ELEMENT(2) {        \
      rest += term;              \
      CARRY(float, total, rest); \
    }                            \
    ACROSS_LANES(total, SUM);    \
  } while (0)

inline float square(float x) {
  return x * x;
}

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
  float total;
  SUM_ROW(total, exp(LOAD(x, at[X]) - peak));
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
  SUM_ROW(mean, LOAD(x, at[X]));
  mean /= rows.row.count;
#endif
  float squares;
  SUM_ROW(squares, square(LOAD(x, at[X]) - mean));
  const float factor = rsqrt(squares / rows.row.count + rows.epsilon);
  FOR_EACH_ELEMENT(OPERAND_COUNT) {
    const float scaled = (LOAD(x, at[X]) - mean) * factor * LOAD(scale, at[SCALE]);
    STORE(y, at[Y], scaled + (bias_start >= 0 ? LOAD(bias, at[BIAS]) : 0));
  }

#else
#ifdef TERM
  float total;
  SUM_ROW(total, TERM(LOAD(x, at[X])));
#else
  float total = START;
  FOR_EACH_ELEMENT(2) {
    const float value = LOAD(x, at[X]);
    total = COMBINE(total, value);
  }
  ACROSS_LANES(total, COMBINE);
#endif
  if (lane == 0 && row < rows.rows.count) {
    STORE(y, starts[Y], CONCLUDE(total, (float)rows.row.count));
  }
#endif
}
