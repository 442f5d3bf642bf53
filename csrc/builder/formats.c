#include "builder/formats.h"

#include <string.h>

#include "ops/registry.h"

// Operators that are not elementwise, yet whose outputs have the axes of their first input if they have its
// rank. Each name stands between spaces.
static const char KEEP_AXES[] =
    " ArgMax ArgMin Cast CastLike CenterCropPad Clip Compress Concat CumProd CumSum DequantizeLinear Dropout "
    "DynamicQuantizeLinear Expand Gather GatherElements Hardmax Identity LayerNormalization LogSoftmax "
    "LpNormalization MatMul MatMulInteger PRelu Pad QLinearMatMul QuantizeLinear RMSNormalization ReduceL1 "
    "ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare "
    "Resize ReverseSequence ScatterElements ScatterND Slice Softmax Split Tile TopK Trilu ";
// The inputs of a spatial operator, after the first, that are channels-first too.
static const char SPATIAL_PORTS[] = " W w offset mask ";

static bool is_listed(const char *list, const char *name) {
  return strstr(list, tv_phrase_format(" %s ", name).text) != NULL;
}

static int format_rank(tv_axis_labels format) {
  return (int)strlen(tv_axis_labels_name(format));
}

static tv_axis_labels channels_first(int rank) {
  if (rank == format_rank(TV_AXES_NCHW)) {
    return TV_AXES_NCHW;
  }
  return rank == format_rank(TV_AXES_NCDHW) ? TV_AXES_NCDHW : TV_AXES_ND;
}

// A node with one output, which reads `input`, in front of `before`. It takes its name from `owner`.
static tv_status add_helper(const tv_node *owner, tv_node *before, const char *type, const char *purpose,
                            tv_value *input, tv_node **out_node) {
  tv_graph *graph = owner->graph;
  tv_node_spec spec = {.name = tv_region_format(&graph->region, "%s/%s", owner->name, purpose),
                       .op = tv_registry_find(NULL, type, TV_NEWEST_OPSET),
                       .opset = TV_NEWEST_OPSET,
                       .input_count = 1,
                       .output_count = 1,
                       .before = before};
  if (spec.name == NULL) {
    return tv_out_of_memory();
  }
  tv_value *output = NULL;
  TV_TRY(tv_graph_add_value(graph, spec.name, &output));
  TV_TRY(tv_graph_add_node(graph, &spec, out_node));
  tv_node_set_input(*out_node, 0, input);
  tv_node_set_output(*out_node, 0, output);
  return TV_OK;
}

static tv_status finish_transpose(tv_node *transpose, tv_axis_labels from, tv_axis_labels to) {
  const char *source = tv_axis_labels_name(from);
  const char *target = tv_axis_labels_name(to);
  if (format_rank(from) != format_rank(to)) {
    return tv_fail(TV_SHAPE_ERROR, "'%s' is %s, and cannot be read as %s", transpose->inputs[0].value->name,
                   source, target);
  }
  int64_t order[TV_MAX_RANK];
  for (int axis = 0; target[axis] != '\0'; axis++) {
    order[axis] = strchr(source, target[axis]) - source;
  }
  tv_attribute perm = {
      .name = "perm", .type = TV_ATTRIBUTE_INTS, .count = format_rank(to), .integers = order};
  TV_TRY(tv_node_set_attribute(transpose, &perm));
  TV_TRY(tv_node_infer(transpose));
  transpose->outputs[0]->fact.type.format = to;
  return TV_OK;
}

static tv_status transpose_input(tv_node *node, int index, tv_axis_labels from, tv_axis_labels to) {
  if (from == to || from == TV_AXES_ND || to == TV_AXES_ND) {
    return TV_OK;
  }
  tv_node *transpose = NULL;
  TV_TRY(add_helper(node, node, "Transpose",
                    tv_phrase_format("input%d_to_%s", index, tv_axis_labels_name(to)).text,
                    node->inputs[index].value, &transpose));
  tv_node_set_input(node, index, transpose->outputs[0]);
  return finish_transpose(transpose, from, to);
}

// The output keeps its name and its uses, and the node gets a new one behind a Transpose.
static tv_status transpose_output(tv_node *node, int index, tv_axis_labels to) {
  tv_value *output = node->outputs[index];
  tv_axis_labels from = output->fact.type.format;
  tv_node *transpose = NULL;
  TV_TRY(add_helper(node, node->next, "Transpose",
                    tv_phrase_format("output%d_to_%s", index, tv_axis_labels_name(to)).text, NULL,
                    &transpose));
  tv_value *inner = transpose->outputs[0];
  inner->fact = output->fact;
  tv_node_set_output(node, index, inner);
  tv_node_set_input(transpose, 0, inner);
  tv_node_set_output(transpose, 0, output);
  return finish_transpose(transpose, from, to);
}

// Whether the value is a list with one item for each channel, which its format has padded with ones.
static bool is_channel_list(const tv_value *value, tv_axis_labels format) {
  const tv_shape *shape = &value->fact.type.shape;
  bool padded = format != TV_AXES_ND && shape->rank == format_rank(format);
  for (int axis = 0; padded && axis < shape->rank; axis++) {
    padded = tv_axis_labels_name(format)[axis] == 'C' || tv_dim_is(shape->dims[axis], 1);
  }
  return padded;
}

// A bias or a scale is wanted as a vector, whatever format it was declared in.
static tv_status flatten_input(tv_node *node, int index) {
  tv_node *reshape = NULL;
  TV_TRY(add_helper(node, node, "Reshape", tv_phrase_format("input%d_to_C", index).text,
                    node->inputs[index].value, &reshape));
  tv_node_set_input(node, index, reshape->outputs[0]);
  tv_value *target = NULL;
  TV_TRY(tv_graph_add_value(node->graph, tv_phrase_format("%s:shape", reshape->name).text, &target));
  TV_TRY(tv_node_resize_inputs(reshape, 2, 0));
  tv_node_set_input(reshape, 1, target);

  int64_t any_length = -1;
  tv_tensor tensor;
  TV_TRY(tv_tensor_init(&tensor, TV_INT64, 1, (int64_t[]){1}));
  tensor.data = &any_length;
  tv_constant *constant = NULL;
  TV_TRY(tv_constant_create(&tensor, 0, &constant));
  tv_status status = tv_graph_set_constant(node->graph, target, constant);
  tv_constant_release(constant);
  return status != TV_OK ? status : tv_node_infer(reshape);
}

static tv_status check_declared(const tv_type *declared, const tv_value *value, tv_shape *out_shape) {
  const tv_type *type = &value->fact.type;
  if (declared->dtype != TV_UNDEFINED && type->dtype != TV_UNDEFINED && declared->dtype != type->dtype) {
    return tv_fail(TV_MODEL_ERROR, "'%s' is declared with dtype %s, but is %s", value->name,
                   tv_dtype_name(declared->dtype), tv_dtype_name(type->dtype));
  }
  *out_shape = tv_shape_has_rank(&type->shape) ? type->shape : declared->shape;
  bool agrees = !tv_shape_has_rank(&declared->shape) || declared->shape.rank == out_shape->rank;
  for (int axis = 0; agrees && axis < declared->shape.rank; axis++) {
    agrees = tv_dim_merge(out_shape->dims[axis], declared->shape.dims[axis], &out_shape->dims[axis]);
  }
  if (!agrees) {
    return tv_fail(TV_SHAPE_ERROR, "'%s' is declared with shape %s, but has shape %s", value->name,
                   tv_shape_phrase(&declared->shape).text, tv_shape_phrase(&type->shape).text);
  }
  if (declared->format != TV_AXES_ND && tv_shape_has_rank(out_shape) &&
      out_shape->rank != format_rank(declared->format)) {
    return tv_fail(TV_SHAPE_ERROR, "'%s' has shape %s, which does not fit format %s", value->name,
                   tv_shape_phrase(out_shape).text, tv_axis_labels_name(declared->format));
  }
  return TV_OK;
}

static const tv_type *find_declared(const tv_declaration *list, bool is_output, int index) {
  while (list != NULL && (list->is_output != is_output || list->index != index)) {
    list = list->next;
  }
  return list != NULL ? &list->type : NULL;
}

// Applies the input's declaration, and finds the format in which the node then sees it.
static tv_status declare_input(tv_node *node, int index, const tv_type *declared,
                               tv_axis_labels *out_format) {
  *out_format = node->inputs[index].value->fact.type.format;
  if (declared == NULL) {
    return TV_OK;
  }
  TV_TRY(transpose_input(node, index, *out_format, declared->format));
  *out_format = declared->format != TV_AXES_ND ? declared->format : *out_format;
  tv_shape shape;
  return check_declared(declared, node->inputs[index].value, &shape);
}

static tv_status adapt_spatial_input(tv_node *node, int index, tv_axis_labels format) {
  if (index == 0 || is_listed(SPATIAL_PORTS, tv_op_input(node->op, index)->name)) {
    return transpose_input(node, index, format, channels_first(format_rank(format)));
  }
  return is_channel_list(node->inputs[index].value, format) ? flatten_input(node, index) : TV_OK;
}

// Brings the inputs into the formats that the node needs. `out_format` is that of its results.
static tv_status adapt_inputs(tv_node *node, const tv_declaration *declarations, tv_axis_labels *out_format) {
  bool keeps_axes = node->op->domain == NULL && is_listed(KEEP_AXES, node->op->name);
  bool spatial = (node->op->flags & TV_OP_SPATIAL) && !keeps_axes;
  bool joins = (node->op->flags & TV_OP_ELEMENTWISE) || tv_op_is(node->op, NULL, "Concat");
  *out_format = TV_AXES_ND;
  for (int index = 0; index < node->input_count; index++) {
    tv_axis_labels format = TV_AXES_ND;
    if (node->inputs[index].value != NULL) {
      TV_TRY(declare_input(node, index, find_declared(declarations, false, index), &format));
    }
    if (format == TV_AXES_ND) {
      continue;
    }
    if (spatial) {
      TV_TRY(adapt_spatial_input(node, index, format));
      *out_format = index == 0 ? channels_first(format_rank(format)) : *out_format;
    } else if (*out_format == TV_AXES_ND && (joins || (keeps_axes && index == 0))) {
      *out_format = format;
    } else if (joins && format_rank(format) == format_rank(*out_format)) {
      TV_TRY(transpose_input(node, index, format, *out_format));
    }
  }
  return TV_OK;
}

static tv_status declare_output(tv_node *node, int index, const tv_type *declared) {
  tv_value *output = node->outputs[index];
  tv_type *type = &output->fact.type;
  if (declared->format != TV_AXES_ND) {
    if (type->format == TV_AXES_ND && (node->op->flags & TV_OP_SPATIAL)) {
      type->format = channels_first(type->shape.rank);
    }
    if (type->format != TV_AXES_ND && type->format != declared->format) {
      TV_TRY(transpose_output(node, index, declared->format));
    }
    type->format = declared->format;
  }
  tv_shape shape;
  TV_TRY(check_declared(declared, output, &shape));
  type->shape = shape;
  return TV_OK;
}

static tv_status finish_outputs(tv_node *node, const tv_declaration *declarations, tv_axis_labels format) {
  for (int index = 0; index < node->output_count; index++) {
    if (node->outputs[index] == NULL) {
      continue;
    }
    tv_type *type = &node->outputs[index]->fact.type;
    if (format != TV_AXES_ND && type->kind == TV_TENSOR &&
        (type->shape.rank == format_rank(format) || !tv_shape_has_rank(&type->shape))) {
      type->format = format;
    }
    const tv_type *declared = find_declared(declarations, true, index);
    if (declared != NULL) {
      TV_TRY(declare_output(node, index, declared));
    }
  }
  return TV_OK;
}

// A body that captures a tensor with a format must honour it too.
static tv_status adapt_bodies(const tv_node *node) {
  bool needed = false;
  for (int capture = 0; capture < node->capture_count; capture++) {
    needed |= node->inputs[node->input_count + capture].value->fact.type.format != TV_AXES_ND;
  }
  for (size_t index = 0; needed && index < node->attributes.count; index++) {
    if (node->attributes.items[index].type != TV_ATTRIBUTE_GRAPH) {
      continue;
    }
    tv_graph *body = node->attributes.items[index].graph;
    tv_value **captured = body->inputs.items + body->inputs.count - node->capture_count;
    for (int capture = 0; capture < node->capture_count; capture++) {
      captured[capture]->fact.type = node->inputs[node->input_count + capture].value->fact.type;
    }
    TV_TRY(tv_infer_with_formats(body, NULL));
  }
  return TV_OK;
}

static tv_status infer_node(tv_node *node, const tv_declaration *declarations) {
  tv_axis_labels format = TV_AXES_ND;
  TV_TRY(tv_node_context(node, adapt_inputs(node, declarations, &format)));
  TV_TRY(tv_node_context(node, adapt_bodies(node)));
  TV_TRY(tv_node_infer(node));
  return tv_node_context(node, finish_outputs(node, declarations, format));
}

tv_status tv_infer_with_formats(tv_graph *graph, const tv_declaration *const *declarations) {
  tv_node *next = NULL;
  for (tv_node *node = graph->first; node != NULL; node = next) {
    next = node->next;  // Past any node that is added behind this one, which is inferred already.
    TV_TRY(infer_node(node, declarations != NULL ? declarations[node->id] : NULL));
  }
  return TV_OK;
}
