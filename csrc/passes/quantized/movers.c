// Operators that only move elements give the same numbers on bytes as on floats, for a quarter of the memory.
// So a DequantizeLinear sinks below them and a QuantizeLinear rises above them, and where the two meet with
// equal scales, both go.
#include <math.h>

#include "passes/quantized/quantized.h"
#include "passes/rewrite/pattern.h"

enum { PAD_VALUE = 2 };
// How many operators in a row a QuantizeLinear rises above.
enum { MAX_DEPTH = 8 };

static bool is_one_of(const tv_node *node, const char *const *ops, size_t count) {
  bool found = false;
  for (size_t index = 0; index < count; index++) {
    found |= tv_node_is(node, ops[index]);
  }
  return found;
}

// Whether its result has every element of its first input.
static bool keeps_all(const tv_node *node) {
  static const char *const ops[] = {"Reshape", "Flatten", "Transpose", "Squeeze",      "Unsqueeze",
                                    "Expand",  "Tile",    "Pad",       "DepthToSpace", "SpaceToDepth"};
  return is_one_of(node, ops, TV_COUNT_OF(ops)) ||
         (tv_node_is(node, "Resize") && tv_node_text_is(node, "mode", "nearest") &&
          !tv_node_text_is(node, "coordinate_transformation_mode", "tf_crop_and_resize"));
}

bool tv_node_can_move_bytes(const tv_node *node) {
  static const char *const selectors[] = {"Slice", "Gather", "MaxPool"};
  const bool selects = is_one_of(node, selectors, TV_COUNT_OF(selectors));
  const bool moves = tv_node_is(node, "Split") || ((selects || keeps_all(node)) && node->output_count == 1);
  return moves && node->device == NULL && node->outputs[0] != NULL &&
         tv_dtypes_have(node->op->inputs[0].dtypes, TV_UINT8);
}

// The byte that a Pad adds, and whether that stands for its value exactly. False if the value is not known.
static bool read_padding(const tv_node *pad, tv_quantization bytes, float *out_byte, bool *out_exact) {
  const float lowest = bytes.dtype == TV_INT8 ? INT8_MIN : 0;
  double value = 0;
  if (tv_node_input(pad, PAD_VALUE) != NULL && !tv_value_number(tv_node_input(pad, PAD_VALUE), &value)) {
    return false;
  }
  *out_byte = fminf(fmaxf(rintf((float)value / bytes.scale) + bytes.zero_point, lowest), lowest + UINT8_MAX);
  *out_exact = (*out_byte - bytes.zero_point) * bytes.scale == value;
  return true;
}

// Whether a MaxPool may have a window with only padding. Its result is then -inf, for which no byte stands.
static bool may_pool_nothing(const tv_node *pool) {
  const tv_ints window = tv_node_ints(pool, "kernel_shape");
  const tv_ints dilations = tv_node_ints(pool, "dilations");
  const tv_ints pads = tv_node_ints(pool, "pads");
  const bool adapts =
      !tv_node_text_is(pool, "auto_pad", "NOTSET") && !tv_node_text_is(pool, "auto_pad", "VALID");
  bool possible = false;
  for (int64_t side = 0; side < 2 * window.count; side++) {
    const int64_t axis = side % window.count;
    const int64_t pad = side < pads.count ? pads.items[side] : 0;
    const bool has_gaps = axis < dilations.count && dilations.items[axis] > 1;
    possible |= has_gaps ? adapts || pad > 0 : pad >= window.items[axis];
  }
  return possible;
}

// A copy of the mover, which reads `bytes`.
static tv_value *move_bytes(tv_edit *edit, const tv_node *mover, tv_value *bytes, float padding) {
  tv_draft draft = {.inputs = {bytes}, .like = mover, .output_count = mover->output_count};
  for (int input = 1; input < mover->input_count; input++) {
    draft.inputs[input] = tv_node_input(mover, input);
  }
  if (tv_node_is(mover, "Pad") && bytes != NULL) {
    draft.inputs[PAD_VALUE] = tv_edit_scalar(edit, tv_value_dtype(bytes), padding);
  }
  return tv_edit_add(edit, &draft);
}

// A copy of a QuantizeLinear or a DequantizeLinear, which reads `x`. Its result is no tensor of the source
// graph, so it stands for no source node.
static tv_value *convert_like(tv_edit *edit, const tv_node *node, tv_value *x) {
  tv_node *heir = edit->heir;
  tv_value *result = tv_edit_add(
      edit, &(tv_draft){.inputs = {x, tv_node_input(node, 1), tv_node_input(node, 2)}, .like = node});
  if (result != NULL && result->producer != NULL) {
    result->producer->sources = NULL;
  }
  edit->heir = heir;
  return result;
}

static bool sink_dequantize(const tv_match *match, tv_edit *edit) {
  const tv_node *mover = edit->root;
  const tv_node *dequantize = tv_node_input(mover, 0)->producer;
  (void)match;
  tv_quantization bytes;
  float padding = 0;
  bool exact = true;
  if (!tv_node_can_move_bytes(mover) || !tv_node_is(dequantize, "DequantizeLinear") ||
      !tv_nodes_can_fuse(dequantize, mover) || !tv_quantization_of(dequantize, &bytes) ||
      (tv_value_constant(tv_node_input(dequantize, 0)) != NULL && !tv_node_is(mover, "Gather")) ||
      (tv_node_is(mover, "MaxPool") && may_pool_nothing(mover)) ||
      (tv_node_is(mover, "Pad") && !(read_padding(mover, bytes, &padding, &exact) && exact))) {
    return false;
  }
  tv_value *moved = move_bytes(edit, mover, tv_node_input(dequantize, 0), padding);
  for (int output = 0; moved != NULL && output < mover->output_count; output++) {
    tv_value *old = mover->outputs[output];
    tv_value *part = output == 0 ? moved : moved->producer->outputs[output];
    if (tv_value_is_used(old)) {
      if (part->producer != NULL) {
        part->fact.type.shape = old->fact.type.shape;
      }
      tv_edit_replace(edit, old, convert_like(edit, dequantize, part));
    }
  }
  return true;
}

// Whether `value` is dequantised from just what `quantize` would make of it.
static bool restores(const tv_value *value, const tv_node *quantize, tv_quantization wanted) {
  tv_quantization own;
  return tv_node_is(value->producer, "DequantizeLinear") && tv_nodes_can_fuse(value->producer, quantize) &&
         tv_quantization_of(value->producer, &own) && own.dtype == wanted.dtype &&
         own.scale == wanted.scale && own.zero_point == wanted.zero_point && isfinite(own.scale * UINT8_MAX);
}

// How many inputs of the value's producer would be quantised in place of the value.
static int inputs_to_quantize(const tv_value *value, const tv_node *quantize, tv_quantization wanted) {
  const tv_node *node = value->producer;
  float padding = 0;
  bool exact = false;
  if (node == NULL || !tv_nodes_can_fuse(node, quantize) || value->use_count != 1 ||
      value->output_count > 0) {
    return 0;
  }
  if (tv_node_is(node, "Concat")) {
    return node->input_count;
  }
  return tv_node_can_move_bytes(node) && keeps_all(node) &&
         (!tv_node_is(node, "Pad") || read_padding(node, wanted, &padding, &exact));
}

// What `quantize` would make of `value`. The movers that lead to it are changed in place, since a Concat may
// have more inputs than a draft.
// NOLINTNEXTLINE(misc-no-recursion): bounded by MAX_DEPTH
static tv_value *quantize_early(tv_edit *edit, const tv_node *quantize, tv_quantization wanted,
                                tv_value *value, int depth) {
  tv_node *mover = value->producer;
  if (restores(value, quantize, wanted)) {
    tv_edit_check(edit, TV_ARRAY_PUSH(&edit->released, mover));
    return tv_node_input(mover, 0);
  }
  const int count = depth < MAX_DEPTH ? inputs_to_quantize(value, quantize, wanted) : 0;
  if (count == 0) {
    return convert_like(edit, quantize, value);
  }
  float padding = 0;
  bool exact = false;
  tv_node *root = edit->root;
  edit->root = mover;  // New nodes stand before it.
  for (int input = 0; input < count; input++) {
    tv_value *bytes = quantize_early(edit, quantize, wanted, tv_node_input(mover, input), depth + 1);
    if (bytes != NULL) {
      tv_node_set_input(mover, input, bytes);
    }
  }
  if (tv_node_is(mover, "Pad") && read_padding(mover, wanted, &padding, &exact)) {
    tv_value *padded = move_bytes(edit, mover, tv_node_input(mover, 0), padding);
    tv_edit_check(edit, TV_ARRAY_PUSH(&edit->released, mover));
    value = padded;
  } else {
    value->fact.type.dtype = wanted.dtype;
  }
  edit->root = root;
  return value;
}

static bool raise_quantize(const tv_match *match, tv_edit *edit) {
  tv_value *real = tv_match_value(match, "x");
  const tv_node *quantize = edit->root;
  tv_quantization wanted;
  if (quantize->device != NULL || !tv_quantization_of(quantize, &wanted) ||
      !(restores(real, quantize, wanted) || inputs_to_quantize(real, quantize, wanted) > 0)) {
    return false;
  }
  tv_value *bytes = quantize_early(edit, quantize, wanted, real, 0);
  edit->heir = bytes != NULL ? bytes->producer : NULL;
  tv_edit_replace_root(edit, bytes);
  return true;
}

// Attention's queries and keys are multiplied by a number after their transposes. In the scale, that lets the
// QuantizeLinear rise to the projection.
static bool absorb_factor(const tv_match *match, tv_edit *edit) {
  const tv_node *quantize = edit->root;
  tv_value *x = tv_match_value(match, "x");
  tv_quantization wanted;
  double factor = 0;
  if (quantize->device != NULL || !tv_quantization_of(quantize, &wanted) ||
      !tv_value_number(tv_match_value(match, "factor"), &factor) || !(factor > 0) ||
      !isnormal((float)(wanted.scale / factor)) || !tv_node_is(x->producer, "Transpose") ||
      !tv_shape_equal(tv_value_shape(x), tv_value_shape(quantize->outputs[0]))) {
    return false;
  }
  tv_value *scale = tv_edit_scalar(edit, TV_FLOAT32, wanted.scale / factor);
  tv_edit_replace_root(edit, tv_edit_add(edit, &(tv_draft){.inputs = {x, scale, tv_node_input(quantize, 2)},
                                                           .like = quantize}));
  return true;
}

// A view that keeps the rows whole goes behind their Softmax, which then follows the scores directly. ONNX's
// converter flattens around each Softmax, and quantisers upgrade old files with it.
static bool lift_softmax(const tv_match *match, tv_edit *edit) {
  const tv_node *dequantize = tv_match_node(match, "dequantize");
  tv_value *x = tv_match_value(match, "x");
  const tv_shape *shape = tv_value_shape(edit->root->outputs[0]);
  tv_quantization bytes;
  if (!tv_node_works_on_last_axis(edit->root) || !tv_shape_is_determined(shape) ||
      tv_value_shape(x)->rank < 1 ||
      !tv_dim_equal(tv_shape_dim(tv_value_shape(x), -1), tv_shape_dim(shape, -1)) ||
      (dequantize != NULL && !tv_quantization_of(dequantize, &bytes))) {
    return false;
  }
  x = dequantize != NULL ? convert_like(edit, dequantize, x) : x;
  tv_value *weights = TV_ADD(edit, "Softmax", {x}, {TV_SET_INT("axis", -1)}, .like = edit->root);
  tv_edit_replace_root(edit, tv_edit_reshape(edit, weights, shape));
  return true;
}

static bool undo_reshape(const tv_match *match, tv_edit *edit) {
  tv_value *x = tv_match_value(match, "x");
  if (!tv_shape_equal(tv_value_shape(x), tv_value_shape(edit->root->outputs[0]))) {
    return false;
  }
  tv_edit_replace_root(edit, x);
  return true;
}

static const tv_fusion FUSIONS[] = {
    {"Reshape(Reshape(x))", undo_reshape},
    {"Reshape | Flatten | Transpose | Squeeze | Unsqueeze | Expand | Tile | Pad", sink_dequantize},
    {"DepthToSpace | SpaceToDepth | Resize | Slice | Split | Gather | MaxPool", sink_dequantize},
    {"QuantizeLinear(x)", raise_quantize},
    {"Softmax(Flatten(x) | dequantize=DequantizeLinear(Flatten(x) | Reshape(x)))", lift_softmax},
};

tv_status tv_move_bytes(tv_graph *graph) {
  TV_TRY(tv_fuse(graph, &(tv_fusion){"QuantizeLinear(Mul(x, #factor))", absorb_factor}, 1));
  TV_TRY(tv_fuse(graph, FUSIONS, TV_COUNT_OF(FUSIONS)));
  // Those around a Softmax have only now come together.
  return tv_fuse(graph, FUSIONS, 1);
}
