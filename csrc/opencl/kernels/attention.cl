// Attention that never stores the scores. A group takes QUERIES rows through all keys, GROUP_SIZE at a time.
// Each work-item first scores one key against those rows, and then adds to one column of their results.
//
// The host defines MASK0 to MASK2 as one of the kinds below, and GUARD as a tv_attention_guard.

#define QUERIES 8

#define TYPE_ABSENT uchar
#define MASK_ABSENT(score, mask, offset, fill) (score)
#define TYPE_ADD float
#define MASK_ADD(score, mask, offset, fill) ((score) + (mask)[offset])
#define TYPE_ADD_HALF half
#define MASK_ADD_HALF(score, mask, offset, fill) ((score) + vload_half(offset, mask))
#define TYPE_KEEP uchar
#define MASK_KEEP(score, mask, offset, fill) ((mask)[offset] ? (score) : (fill))
#define TYPE_KEEP_OR_ADD uchar
#define MASK_KEEP_OR_ADD(score, mask, offset, fill) ((mask)[offset] ? (score) : (score) + (fill))
#define TYPE_DROP uchar
#define MASK_DROP(score, mask, offset, fill) ((mask)[offset] ? (fill) : (score))

enum { Y, Q, K, V, FIRST_MASK, OPERAND_COUNT = FIRST_MASK + TV_CL_MAX_MASKS };
enum { GUARD_NONE, GUARD_EMPTY_ROWS, GUARD_ALL };

#define AT(operand, i, j) \
  (at[operand] + (i) * attention.matrices[operand].row + (j) * attention.matrices[operand].column)
#define CALL(kind, score, mask, offset, fill) kind(score, mask, offset, fill)
#define APPLY_MASK(index, kind, score)                                                                   \
  (key < attention.mask_lengths[index]                                                                   \
       ? CALL(JOIN(MASK_, kind), score, mask##index, AT(FIRST_MASK + index, query, key), attention.mask_fills[index]) \
       : -INFINITY)

kernel void run(tv_cl_attention_arguments attention, OPERAND(STORED, y), OPERAND(const STORED, q),
                OPERAND(const STORED, k), OPERAND(const STORED, v), OPERAND(const JOIN(TYPE_, MASK0), mask0),
                OPERAND(const JOIN(TYPE_, MASK1), mask1), OPERAND(const JOIN(TYPE_, MASK2), mask2)) {
  local float weights[QUERIES][GROUP_SIZE + 1];
  local float peaks[QUERIES];
  local float totals[QUERIES];
  local float rests[QUERIES];  // What the totals have lost.
  local float rescales[QUERIES];
  const int item = get_local_id(0);
  const int column_tiles = (attention.value_depth + GROUP_SIZE - 1) / GROUP_SIZE;
  const int query_tiles = (attention.queries + QUERIES - 1) / QUERIES;
  const int column = get_group_id(0) % column_tiles * GROUP_SIZE + item;
  const int first_query = get_group_id(0) / column_tiles % query_tiles * QUERIES;
  const int matrix = get_group_id(0) / column_tiles / query_tiles;
  const int rows = min(QUERIES, attention.queries - first_query);
  const int head = matrix % attention.stack.dims[attention.stack.rank - 1];
  int at[] = {y_start, q_start, k_start, v_start, mask0_start, mask1_start, mask2_start};
  locate(&attention.stack, matrix, at, OPERAND_COUNT);
  at[K] += head / attention.head_shares[0] * attention.head_strides[0];
  at[V] += head / attention.head_shares[1] * attention.head_strides[1];

  float sums[QUERIES] = {0};
  float blocks[QUERIES] = {0};
  for (int row = item; row < QUERIES; row += GROUP_SIZE) {
    peaks[row] = -INFINITY;
    totals[row] = 0;
    rests[row] = 0;
  }
  for (int first_key = 0; first_key < attention.keys; first_key += GROUP_SIZE) {
    const int count = min(GROUP_SIZE, attention.keys - first_key);
    const int key = first_key + item;
    float scores[QUERIES] = {0};
    for (int index = 0; item < count && index < attention.depth; index++) {
      const float factor = LOAD(k, AT(K, key, index));
#pragma unroll
      for (int row = 0; row < QUERIES; row++) {
        scores[row] += LOAD(q, AT(Q, first_query + min(row, rows - 1), index)) * factor;
      }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int row = 0; item < count && row < QUERIES; row++) {
      const int query = first_query + min(row, rows - 1);
      float score = scores[row] * attention.scale;
      score = attention.softcap != 0 ? attention.softcap * tanh(score / attention.softcap) : score;
      score = APPLY_MASK(0, MASK0, score);
      score = APPLY_MASK(1, MASK1, score);
      score = APPLY_MASK(2, MASK2, score);
      weights[row][item] = attention.causal && key > query ? score - INFINITY : score;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int row = item; row < QUERIES; row += GROUP_SIZE) {
      float peak = peaks[row];
      for (int index = 0; index < count; index++) {
        peak = fmax(peak, weights[row][index]);
      }
      const float base = peak == -INFINITY ? 0 : peak;
      rescales[row] = exp(peaks[row] - base);
      float total = totals[row] * rescales[row];
      float block = rests[row] * rescales[row];
      for (int index = 0; index < count; index++) {
        weights[row][index] = exp(weights[row][index] - base);
        block += weights[row][index];
      }
      CARRY(float, total, block);
      peaks[row] = peak;
      totals[row] = total;
      rests[row] = block;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll
    for (int row = 0; row < QUERIES; row++) {
      sums[row] *= rescales[row];
      blocks[row] *= rescales[row];
    }
    for (int index = 0; column < attention.value_depth && index < count; index++) {
      const float value = LOAD(v, AT(V, first_key + index, column));
#pragma unroll
      for (int row = 0; row < QUERIES; row++) {
        blocks[row] += weights[row][index] * value;
      }
    }
#pragma unroll
    for (int row = 0; row < QUERIES; row++) {
      CARRY(float, sums[row], blocks[row]);
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int row = 0; column < attention.value_depth && row < rows; row++) {
    const float total = totals[row];
    const bool empty = GUARD == GUARD_NONE ? attention.keys == 0 : total == 0;
    const bool spoiled = GUARD == GUARD_ALL ? isnan(total) : false;
    // The guard makes the weights zeros, which still meet the values.
    float guarded = 0;
    for (int key = 0; spoiled && key < attention.keys; key++) {
      guarded += 0 * LOAD(v, AT(V, key, column));
    }
    STORE(y, AT(Y, first_query + row, column), spoiled ? guarded : empty ? sums[row] : sums[row] / total);
  }
}
