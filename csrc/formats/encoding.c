// Integers are stored as all the scales (float32), all the zero points (a byte each), and then the levels in
// the tensor's own order, the first of two 4-bit ones in the low half. A weight is (level - zero) * scale.
#include "formats/encoding.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"

// Narrowing anything smaller saves nothing that could be measured.
#define MIN_NARROWED_COUNT 4096
#define INT8_BLOCK 64

typedef enum role { NO_WEIGHT, OTHER_WEIGHT, ROWS_SUMMED, COLUMNS_SUMMED } role;

static role role_of(const tv_value *value);

static role combine(role a, role b) {
  return a == b ? a : a == NO_WEIGHT || b == NO_WEIGHT ? NO_WEIGHT : OTHER_WEIGHT;
}

static role role_in_bodies(const tv_node *node, int capture) {
  role found = NO_WEIGHT;
  bool first = true;
  for (size_t index = 0; index < node->attributes.count; index++) {
    const tv_attribute *body = &node->attributes.items[index];
    const tv_value *input =
        body->type == TV_ATTRIBUTE_GRAPH
            ? body->graph->inputs.items[body->graph->inputs.count - (size_t)(node->capture_count - capture)]
            : NULL;
    if (input && input->uses) {
      found = first ? role_of(input) : combine(found, role_of(input));
      first = false;
    }
  }
  return found;
}

static role role_in(const tv_use *use) {
  static const struct {
    const char *op;
    int input;
  } OTHERS[] = {{"Conv", 1}, {"ConvTranspose", 1}, {"Gather", 0}, {"GRU", 1},
                {"GRU", 2},  {"LSTM", 1},          {"LSTM", 2}};
  const tv_node *node = use->node;
  int input = (int)(use - node->inputs);
  if (input >= node->input_count) {
    return role_in_bodies(node, input - node->input_count);
  }
  if (input == 1 && (tv_op_is(node->op, NULL, "MatMul") || tv_op_is(node->op, NULL, "Gemm"))) {
    return tv_node_int(node, "transB") ? COLUMNS_SUMMED : ROWS_SUMMED;
  }
  for (size_t index = 0; index < TV_COUNT_OF(OTHERS); index++) {
    if (input == OTHERS[index].input && tv_op_is(node->op, NULL, OTHERS[index].op)) {
      return OTHER_WEIGHT;
    }
  }
  // A table of embeddings is often also the last layer's weights, transposed.
  const tv_use *next = tv_op_is(node->op, NULL, "Transpose") ? node->outputs[0]->uses : NULL;
  return next && !next->next && tv_op_is(next->node->op, NULL, "MatMul") ? OTHER_WEIGHT : NO_WEIGHT;
}

static role role_of(const tv_value *value) {
  role found = value->uses && value->output_count == 0 ? role_in(value->uses) : NO_WEIGHT;
  for (const tv_use *use = value->uses; found != NO_WEIGHT && use->next; use = use->next) {
    found = combine(found, role_in(use->next));
  }
  return found;
}

tv_encoding tv_encoding_choose(tv_encoding asked, const tv_value *constant) {
  const tv_tensor *tensor = &constant->constant->tensor;
  bool large =
      tensor->dtype == TV_FLOAT32 && tensor->rank >= 2 && tv_tensor_count(tensor) >= MIN_NARROWED_COUNT;
  role found = asked.dtype != TV_UNDEFINED && large ? role_of(constant) : NO_WEIGHT;
  if (found == NO_WEIGHT) {
    return (tv_encoding){0};
  }
  if (tv_dtype_is_float(asked.dtype)) {
    return (tv_encoding){.dtype = asked.dtype};
  }
  if (found == OTHER_WEIGHT) {
    return (tv_encoding){TV_INT8, INT8_BLOCK, tv_tensor_count(tensor) / tensor->dims[0], 1};
  }
  const int64_t *matrix = &tensor->dims[tensor->rank - 2];
  return found == ROWS_SUMMED ? (tv_encoding){asked.dtype, asked.block, matrix[0], matrix[1]}
                              : (tv_encoding){asked.dtype, asked.block, matrix[1], 1};
}

tv_phrase tv_encoding_phrase(tv_encoding encoding) {
  const char *name = tv_dtype_name(encoding.dtype);
  return tv_dtype_is_float(encoding.dtype)
             ? tv_phrase_format("%s", name)
             : tv_phrase_format("%s %" PRId64 " %" PRId64 " %" PRId64, name, encoding.block, encoding.length,
                                encoding.inner);
}

tv_status tv_encoding_parse(tv_bytes text, const tv_tensor *description, tv_encoding *out_encoding) {
  tv_phrase words = tv_phrase_format("%.*s", TV_SHOW(text));
  char *rest = words.text + strcspn(words.text, " ");
  tv_encoding encoding = {
      tv_dtype_from_name(tv_phrase_format("%.*s", (int)(rest - words.text), words.text).text), 0, 0, 0};
  encoding.block = strtoll(rest, &rest, 10);
  encoding.length = strtoll(rest, &rest, 10);
  encoding.inner = strtoll(rest, &rest, 10);
  int64_t slab = 0;
  bool in_blocks = (encoding.dtype == TV_INT8 || encoding.dtype == TV_INT4) && encoding.block > 0 &&
                   encoding.block <= TV_MAX_ELEMENTS && encoding.length > 0 && encoding.inner > 0 &&
                   tv_checked_multiply(encoding.length, encoding.inner, &slab) &&
                   tv_tensor_count(description) % slab == 0;
  if (description->dtype != TV_FLOAT32 ||
      !(in_blocks || encoding.dtype == TV_FLOAT16 || encoding.dtype == TV_BFLOAT16)) {
    return tv_fail(TV_MODEL_ERROR, "a tensor of %s cannot have the encoding '%s'",
                   tv_tensor_phrase(description).text, words.text);
  }
  *out_encoding = encoding;
  return TV_OK;
}

static int64_t block_count(tv_encoding encoding, const tv_tensor *tensor) {
  return tv_tensor_count(tensor) / encoding.length * tv_divide_up(encoding.length, encoding.block);
}

size_t tv_encoding_bytes(tv_encoding encoding, const tv_tensor *description) {
  size_t elements = (size_t)tv_divide_up(tv_tensor_count(description) * tv_dtype_bits(encoding.dtype), 8);
  return elements + (tv_dtype_is_float(encoding.dtype)
                         ? 0
                         : (size_t)block_count(encoding, description) * (sizeof(float) + 1));
}

// The first of the `inner` blocks that a row of that many elements lies in.
static int64_t first_block(tv_encoding encoding, int64_t row) {
  return (row / encoding.length * tv_divide_up(encoding.length, encoding.block) +
          row % encoding.length / encoding.block) *
         encoding.inner;
}

// One block, whose elements are `inner` apart. Its levels span its values and zero.
static bool quantize_block(tv_encoding encoding, const float *weights, int64_t first, int64_t count,
                           float *out_scale, uint8_t *out_zero, uint8_t *levels) {
  float top = (float)((1 << tv_dtype_bits(encoding.dtype)) - 1);
  int64_t end = first + count * encoding.inner;
  float low = 0;
  float high = 0;
  for (int64_t index = first; index < end; index += encoding.inner) {
    if (!isfinite(weights[index])) {
      return false;
    }
    low = weights[index] < low ? weights[index] : low;
    high = weights[index] > high ? weights[index] : high;
  }
  float scale = high / top - low / top;
  float zero = scale > 0 ? fminf(rintf(-low / scale), top) : 0;
  for (int64_t index = first; scale > 0 && index < end; index += encoding.inner) {
    unsigned level = (unsigned)fminf(fmaxf(rintf(weights[index] / scale) + zero, 0), top);
    if (encoding.dtype == TV_INT8) {
      levels[index] = (uint8_t)level;
    } else {
      levels[index / 2] |= (uint8_t)(level << (index % 2 * 4));
    }
  }
  *out_scale = scale;
  *out_zero = (uint8_t)zero;
  return true;
}

static bool quantize(tv_encoding encoding, const tv_tensor *source, void *bytes) {
  memset(bytes, 0, tv_encoding_bytes(encoding, source));
  float *scales = bytes;
  uint8_t *zeros = (uint8_t *)(scales + block_count(encoding, source));
  uint8_t *levels = zeros + block_count(encoding, source);
  bool finite = true;
  for (int64_t row = 0, count = 0; row < tv_tensor_count(source) / encoding.inner; row += count) {
    count = tv_min(encoding.block, encoding.length - row % encoding.length);
    for (int64_t column = 0; column < encoding.inner; column++) {
      finite &= quantize_block(encoding, source->data, row * encoding.inner + column, count, scales++,
                               zeros++, levels);
    }
  }
  return finite;
}

static bool fits_float16(const tv_tensor *source) {
  const float least_overflow = 65520;
  const float *weights = source->data;
  bool fits = true;
  for (int64_t index = tv_tensor_count(source) - 1; index >= 0; index--) {
    fits &= !(fabsf(weights[index]) >= least_overflow && isfinite(weights[index]));
  }
  return fits;
}

tv_status tv_encode(tv_encoding encoding, const tv_tensor *source, void *bytes) {
  bool fits = true;
  if (tv_dtype_is_float(encoding.dtype)) {
    tv_dtype_convert(tv_tensor_count(source), TV_FLOAT32, source->data, 1, encoding.dtype, bytes, 1);
    fits = encoding.dtype != TV_FLOAT16 || fits_float16(source);
  } else {
    fits = quantize(encoding, source, bytes);
  }
  return fits ? TV_OK
              : tv_fail(TV_CONFIG_ERROR, "it has values that %s cannot hold; store the weights as bfloat16",
                        tv_dtype_name(encoding.dtype));
}

// `count` elements from `first` on. Their scales and zero points are `step` apart, which is 0 or 1.
static inline void restore(const uint8_t *levels, bool halves, int64_t first, int64_t count,
                           const float *scales, const uint8_t *zeros, int64_t step, float *weights) {
  for (int64_t done = 0; done < count; done++) {
    int64_t index = first + done;
    int level = halves ? (levels[index >> 1] >> ((index & 1) * 4)) & 15 : levels[index];
    weights[index] = (float)(level - zeros[done * step]) * scales[done * step];
  }
}

void tv_decode(tv_encoding encoding, const void *bytes, const tv_tensor *target) {
  if (tv_dtype_is_float(encoding.dtype)) {
    tv_dtype_convert(tv_tensor_count(target), encoding.dtype, bytes, 1, TV_FLOAT32, target->data, 1);
    return;
  }
  const float *scales = bytes;
  const uint8_t *zeros = (const uint8_t *)(scales + block_count(encoding, target));
  const uint8_t *levels = zeros + block_count(encoding, target);
  bool along = encoding.inner == 1;  // A block's elements follow each other, so it is restored at once.
  for (int64_t row = 0, rows = 1, end = tv_tensor_count(target) / encoding.inner; row < end; row += rows) {
    rows = along ? tv_min(encoding.block, encoding.length - row % encoding.length) : 1;
    int64_t block = first_block(encoding, row);
    restore(levels, encoding.dtype == TV_INT4, row * encoding.inner, rows * encoding.inner, scales + block,
            zeros + block, !along, target->data);
  }
}
