// Compiles a model for one choice of outputs, fed initializers and input shapes.
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/map.h"
#include "runtime/model.h"

static tv_status index_values(tv_value *const *values, size_t count, tv_map *by_name,
                              tv_suggestion *nearest) {
  for (size_t index = 0; index < count; index++) {
    if (values[index] && nearest) {
      tv_suggestion_offer(nearest, values[index]->name);
    } else if (values[index]) {
      TV_TRY(tv_map_put_name(by_name, values[index]->name, values[index]));
    }
  }
  return TV_OK;
}

// Puts every tensor into `by_name` or, if `nearest` is given, offers its name to that instead.
static tv_status index_graph(const tv_graph *graph, tv_map *by_name, tv_suggestion *nearest) {
  TV_TRY(index_values(graph->initializers.items, graph->initializers.count, by_name, nearest));
  TV_TRY(index_values(graph->inputs.items, graph->inputs.count, by_name, nearest));
  TV_FOR_EACH_NODE (node, graph) {
    TV_TRY(index_values(node->outputs, (size_t)node->output_count, by_name, nearest));
  }
  for (size_t index = 0; index < graph->outputs.count; index++) {
    TV_TRY(tv_map_put_name(by_name, graph->outputs.items[index].name, graph->outputs.items[index].value));
  }
  return TV_OK;
}

static tv_status refuse_output(const tv_graph *graph, const char *name, tv_map *by_name) {
  const tv_node *node = tv_graph_find_node(graph, name);
  if (node && tv_node_output(node, 0)) {
    return tv_fail(TV_INPUT_ERROR, "'%s' is a node and not a tensor; did you mean its output '%s'?", name,
                   tv_node_output(node, 0)->name);
  }
  tv_suggestion nearest = {.wanted = name};
  TV_TRY(index_graph(graph, by_name, &nearest));
  return tv_fail(TV_INPUT_ERROR, "the model has no tensor '%s'%s", name, tv_suggestion_phrase(&nearest).text);
}

static const tv_type *declared_type(const tv_graph_output *outputs, size_t count, const char *name) {
  for (size_t index = 0; index < count; index++) {
    if (strcmp(outputs[index].name, name) == 0) {
      return outputs[index].declared;
    }
  }
  return NULL;
}

static tv_status choose_outputs(tv_graph *graph, const tv_variant_spec *spec, tv_map *by_name) {
  TV_TRY(index_graph(graph, by_name, NULL));
  const tv_graph_output *former = graph->outputs.items;  // They stay in the graph's region.
  size_t former_count = graph->outputs.count;
  for (size_t index = 0; index < spec->output_count; index++) {
    if (!tv_map_get_name(by_name, spec->outputs[index])) {
      return refuse_output(graph, spec->outputs[index], by_name);
    }
  }
  for (size_t index = 0; index < former_count; index++) {
    former[index].value->output_count--;
  }
  memset(&graph->outputs, 0, sizeof graph->outputs);
  for (size_t index = 0; index < spec->output_count; index++) {
    const char *name = spec->outputs[index];
    TV_TRY(tv_graph_add_output(graph, name, tv_map_get_name(by_name, name)));
    graph->outputs.items[index].declared = declared_type(former, former_count, name);
  }
  return TV_OK;
}

static bool is_used(const tv_value *value) {
  return value && (value->use_count > 0 || value->output_count > 0);
}

static void drop_unneeded_nodes(tv_graph *graph) {
  for (tv_node *node = graph->last, *previous = NULL; node; node = previous) {
    previous = node->previous;
    bool needed = node->control_use_count > 0;
    for (int output = 0; output < node->output_count; output++) {
      needed = needed || is_used(node->outputs[output]);
    }
    if (!needed) {
      tv_graph_remove_node(graph, node);
    }
  }
}

static void drop_input(tv_graph *graph, size_t index) {
  tv_value **slot = &graph->inputs.items[index];
  (*slot)->is_input = false;
  memmove((void *)slot, (void *)(slot + 1), (--graph->inputs.count - index) * sizeof(tv_value *));
}

static void choose_inputs(tv_graph *graph, const tv_variant_spec *spec) {
  const tv_input_choice *choices = spec->inputs;
  for (size_t index = graph->inputs.count; index-- > 0;) {
    tv_value *input = graph->inputs.items[index];
    if (input->constant && !choices[index].fed) {
      tv_graph_freeze_input(graph, index);
    } else if (spec->outputs && !choices[index].fed && !is_used(input)) {
      drop_input(graph, index);
    } else if (choices[index].shape) {
      input->fact.type.shape = *choices[index].shape;
      tv_shape_import(graph->dims, &input->fact.type.shape);
      for (size_t output = 0; output < graph->outputs.count; output++) {
        graph->outputs.items[output].declared = NULL;  // It was for the file's shapes.
      }
    }
  }
}

static bool changes_nothing(const tv_graph *source, const tv_variant_spec *spec) {
  for (size_t index = 0; index < source->inputs.count; index++) {
    if (spec->inputs[index].shape || (source->inputs.items[index]->constant && !spec->inputs[index].fed)) {
      return false;
    }
  }
  return !spec->outputs;
}

tv_status tv_variant_graph(tv_graph *source, const tv_variant_spec *spec, tv_graph **out_graph) {
  if (changes_nothing(source, spec)) {
    *out_graph = tv_graph_retain(source);
    return TV_OK;
  }
  TV_TRY(tv_graph_clone(source, out_graph));
  if (spec->outputs) {
    tv_map by_name = {0};
    tv_status status = choose_outputs(*out_graph, spec, &by_name);
    tv_map_free(&by_name);
    TV_TRY(status);
    drop_unneeded_nodes(*out_graph);
  }
  choose_inputs(*out_graph, spec);
  return tv_dims_status((*out_graph)->dims);
}

// Compiling names every unknown size of an input. Users have never heard of those names, so an output's size
// is shown only if binding the symbols that they do know is enough to evaluate it.
static void bind_declared_symbols(const tv_graph *declared, const tv_graph *compiled, int64_t *sizes) {
  const int64_t ordinary_size = 1024;  // Large enough that no size derived from it is zero, and divided by.
  tv_dims_unbind(compiled->dims, sizes);
  for (size_t index = 0; index < declared->inputs.count; index++) {
    const tv_shape *shape = &declared->inputs.items[index]->fact.type.shape;
    for (int axis = 0; axis < shape->rank; axis++) {
      if (tv_dim_symbol_name(shape->dims[axis])) {
        (void)tv_dim_bind(compiled->inputs.items[index]->fact.type.shape.dims[axis], ordinary_size, sizes);
      }
    }
  }
  (void)tv_dims_evaluate(compiled->dims, sizes);
}

static void complete_type(tv_type *type, const tv_type *declared, const int64_t *sizes) {
  tv_shape *shape = &type->shape;
  if (declared && !tv_shape_has_rank(shape)) {
    *shape = declared->shape;
    return;
  }
  for (int axis = 0; axis < shape->rank; axis++) {
    int64_t size = 0;
    if (!tv_dim_evaluate(shape->dims[axis], sizes, &size)) {
      bool told = declared && declared->shape.rank == shape->rank;
      shape->dims[axis] = told ? declared->shape.dims[axis] : tv_dim_unknown();
    }
  }
}

static tv_status describe_outputs(tv_variant *variant) {
  const tv_graph *compiled = tv_program_graph(variant->program);
  variant->output_types = tv_allocate(compiled->outputs.count, sizeof(tv_type));
  int64_t *sizes = variant->output_types ? tv_allocate(tv_dims_count(compiled->dims), sizeof *sizes) : NULL;
  if (!sizes) {
    return tv_out_of_memory();
  }
  bind_declared_symbols(variant->graph, compiled, sizes);
  for (size_t index = 0; index < compiled->outputs.count; index++) {
    variant->output_types[index] = compiled->outputs.items[index].value->fact.type;
    complete_type(&variant->output_types[index], variant->graph->outputs.items[index].declared, sizes);
  }
  tv_free(sizes);
  return TV_OK;
}

static tv_status plan_fixed_shapes(const tv_variant *variant, tv_tensor *inputs) {
  for (size_t index = 0; index < variant->graph->inputs.count; index++) {
    const tv_value *input = variant->graph->inputs.items[index];
    const tv_type *type = &input->fact.type;
    if (!tv_shape_is_static(&type->shape) || type->kind != TV_TENSOR || type->optional) {
      return TV_OK;
    }
    int64_t dims[TV_MAX_RANK];
    for (int axis = 0; axis < type->shape.rank; axis++) {
      dims[axis] = type->shape.dims[axis].value;
    }
    TV_TRY(tv_status_context(tv_tensor_init(&inputs[index], type->dtype, type->shape.rank, dims),
                             "input '%s'", input->name));
  }
  tv_plan_summary summary;
  TV_TRY(tv_program_describe(variant->program, inputs, &summary));
  tv_free(summary.steps);
  return TV_OK;
}

static size_t count_nodes(const tv_graph *graph) {
  size_t count = 0;
  TV_FOR_EACH_NODE (node, graph) {
    count++;
  }
  return count;
}

static tv_status build(tv_variant *variant, const tv_variant_spec *spec) {
  double start = tv_clock_now();
  TV_TRY(tv_variant_graph(variant->model->source, spec, &variant->graph));
  tv_compile_options options = variant->model->options;
  options.decoding = spec->decoding;
  TV_TRY(tv_program_compile(variant->graph, &options, &variant->program));
  TV_TRY(describe_outputs(variant));
  tv_tensor *inputs = tv_allocate(variant->graph->inputs.count, sizeof *inputs);
  tv_status status = inputs ? plan_fixed_shapes(variant, inputs) : tv_out_of_memory();
  tv_free(inputs);
  TV_TRY(status);
  tv_log(TV_LOG_INFO, "compiled '%s' from %zu nodes into %zu steps, in %.1f ms", variant->graph->name,
         count_nodes(variant->graph), count_nodes(tv_program_graph(variant->program)),
         1e3 * (tv_clock_now() - start));
  return TV_OK;
}

tv_status tv_variant_create(tv_model *model, const tv_variant_spec *spec, tv_variant **out_variant) {
  tv_variant *variant = tv_allocate(1, sizeof *variant);
  if (!variant) {
    return tv_out_of_memory();
  }
  atomic_init(&variant->references, 1);
  variant->model = tv_model_retain(model);
  // Folding and packing compute, so they get the floating-point mode that runs have.
  tv_team alone = {0};
  tv_thread_settings saved = tv_team_enter(&alone, NULL);
  tv_status status = build(variant, spec);
  tv_team_leave(&alone, saved);
  if (status) {
    tv_variant_release(variant);
    return status;
  }
  *out_variant = variant;
  return TV_OK;
}

tv_variant *tv_variant_retain(tv_variant *variant) {
  atomic_fetch_add(&variant->references, 1);
  return variant;
}

void tv_variant_release(tv_variant *variant) {
  if (variant && atomic_fetch_sub(&variant->references, 1) == 1) {
    tv_free(variant->output_types);
    tv_program_destroy(variant->program);
    tv_graph_release(variant->graph);
    tv_model_release(variant->model);
    tv_free(variant);
  }
}

bool tv_variant_has_outputs(const tv_variant *variant, const char *const *names, size_t count) {
  bool same = count == variant->graph->outputs.count;
  for (size_t index = 0; same && index < count; index++) {
    same = strcmp(names[index], variant->graph->outputs.items[index].name) == 0;
  }
  return same;
}
