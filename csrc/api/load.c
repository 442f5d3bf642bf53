// Loading a model: reading its source, applying the options to that, and the end of the build.
#include "formats/load.h"

#include "api/binding.h"
#include "api/model.h"
#include "api/precision.h"
#include "cpu/micro/micro.h"
#include "runtime/likely_shapes.h"

// One of `path`, `bytes` and `graph` is set.
typedef struct loading {
  const char *path;
  tv_blob *bytes;
  tv_graph *graph;
  tolva_runtime *runtime;
  tolva_model_options options;
  tolva_model **out_model;
} loading;

// Here and below, `*graph` is a reference that the caller releases in any case.
static tv_status read_source(const loading *job, tv_graph **graph) {
  if (job->path) {
    return tv_load_file(job->path, job->options.mmap, job->runtime->context->pool, graph);
  }
  if (job->options.mmap) {
    return tv_fail(TV_CONFIG_ERROR, "mmap needs the path of a file, and this model is in memory");
  }
  if (job->bytes) {
    return tv_load_bytes(job->bytes, NULL, graph);
  }
  *graph = tv_graph_retain(job->graph);
  return TV_OK;
}

// Takes over `successor`, which may be NULL after a failure.
static tv_status replace(tv_graph **graph, tv_graph *successor, tv_status status) {
  if (status) {
    tv_graph_release(successor);
    return status;
  }
  if (successor != *graph) {
    successor->packed_weights = atomic_exchange(&(*graph)->packed_weights, NULL);
  }
  tv_graph_release(*graph);
  *graph = successor;
  return TV_OK;
}

static tv_status apply_rules(const tolva_model_options *options, tv_graph **graph) {
  if (!tv_api_has_rules(options)) {
    return TV_OK;
  }
  tv_graph *copy = NULL;
  tv_status status = tv_graph_clone(*graph, &copy);
  status = status ? status : tv_api_apply_rules(options, copy);
  return replace(graph, copy, status);
}

// Inputs with a default stay inputs, so that they can still be fed.
static tv_status apply_outputs_and_shapes(const tolva_model_options *options, tv_graph **graph) {
  TV_TRY(tv_api_check_names("outputs", options->outputs, options->output_count));
  tv_declared_inputs declared = {0};
  tv_graph *chosen = NULL;
  tv_status status = tv_declared_inputs_read(&declared, *graph, NULL, options->shapes, options->shape_count);
  if (!status) {
    for (size_t index = 0; index < (*graph)->inputs.count; index++) {
      declared.choices[index].fed = (*graph)->inputs.items[index]->constant != NULL;
    }
    const tv_variant_spec spec = {declared.choices, options->outputs, .output_count = options->output_count};
    status = tv_variant_graph(*graph, &spec, &chosen);
  }
  tv_declared_inputs_free(&declared);
  return replace(graph, chosen, status);
}

// The graph is the caller's own. Only a copy of it stops holding the constants that it no longer lists.
static tv_status drop_unused_weights(tv_graph **graph) {
  tv_value **weights = (*graph)->initializers.items;
  size_t kept = 0;
  for (size_t index = 0; index < (*graph)->initializers.count; index++) {
    if (weights[index]->use_count > 0 || weights[index]->output_count > 0 || weights[index]->is_input) {
      weights[kept++] = weights[index];
    }
  }
  (*graph)->initializers.count = kept;
  tv_graph *copy = NULL;
  tv_status status = tv_graph_clone(*graph, &copy);
  return replace(graph, copy, status);
}

static tv_status create_model(const loading *job, tv_graph **graph, tv_model **out_model) {
  const tolva_model_options *options = &job->options;
  tv_compile_options settings = {.optimize = !options->unoptimized,
                                 .kernels.winograd = !options->no_winograd};
  TV_TRY(read_source(job, graph));
  TV_TRY(apply_rules(options, graph));
  if (options->output_count > 0) {
    // The shapes stay out of the source graph, as those of a later resize do.
    const tolva_model_options cut = {.outputs = options->outputs, .output_count = options->output_count};
    TV_TRY(apply_outputs_and_shapes(&cut, graph));
    TV_TRY(drop_unused_weights(graph));
  }
  return tv_model_create(*graph, job->runtime->context, &settings, out_model);
}

// Afterwards the model never reads its source. Forms that its file has packed for likely shapes are taken
// first, since those weights then need not be read unpacked as well.
static tv_status finish_build(const tolva_model *model) {
  const tv_model *built = model->main->model;
  if (tv_weights_awaits_image(built->options.weights)) {
    tv_variant *likely = NULL;
    TV_TRY(tv_variant_at_likely_shapes(model->main, model->declaration.choices, &likely));
    tv_variant_release(likely);
  }
  return tv_model_detach(built);
}

static tv_status build(void *context) {
  const loading *job = context;
  tv_graph *graph = NULL;
  tv_model *model = NULL;
  tolva_model *built = NULL;
  tv_status status = create_model(job, &graph, &model);
  tv_graph_release(graph);
  status = status ? status : tv_api_model(model, NULL, job->options.shapes, job->options.shape_count, &built);
  tv_model_release(model);
  status = status ? status : finish_build(built);
  if (status) {
    tolva_model_release(built);
    return status;
  }
  *job->out_model = built;
  return TV_OK;
}

static tv_status load(loading job, const tolva_model_options *options) {
  TV_TRY(tv_api_read_options(options, &job.options, sizeof job.options));
  tolva_runtime *own = NULL;
  TV_TRY(job.runtime ? TV_OK : tolva_runtime_create(NULL, &own));
  job.runtime = job.runtime ? job.runtime : own;
  tv_status status = tv_on_large_stack(build, &job);
  tolva_runtime_release(own);
  return status;
}

tolva_error *tolva_model_load(tolva_runtime *runtime, const char *path, const tolva_model_options *options,
                              tolva_model **out_model) {
  TV_REQUIRE_OUT(out_model);
  TV_REQUIRE(path);
  return load((loading){.path = path, .runtime = runtime, .out_model = out_model}, options);
}

tolva_error *tolva_model_load_bytes(tolva_runtime *runtime, const void *bytes, size_t size,
                                    const tolva_model_options *options, tolva_model **out_model) {
  TV_REQUIRE_OUT(out_model);
  TV_REQUIRE(bytes);
  tv_blob *borrowed = NULL;
  TV_TRY(tv_blob_wrap((void *)bytes, size, NULL, NULL, &borrowed));
  tv_status status = load((loading){.bytes = borrowed, .runtime = runtime, .out_model = out_model}, options);
  tv_blob_release(borrowed);
  return status;
}

tv_status tv_api_load_graph(tolva_runtime *runtime, tv_graph *source, const tolva_model_options *options,
                            tolva_model **out_model) {
  *out_model = NULL;
  return load((loading){.graph = source, .runtime = runtime, .out_model = out_model}, options);
}

typedef struct derivation {
  const tolva_model_options *options;
  tv_graph *graph;
} derivation;

static tv_status derive(void *context) {
  derivation *job = context;
  TV_TRY(apply_rules(job->options, &job->graph));
  return apply_outputs_and_shapes(job->options, &job->graph);
}

tv_status tv_api_derive_graph(tv_graph *source, const tolva_model_options *options, tv_graph **out_graph) {
  derivation job = {options, tv_graph_retain(source)};
  tv_status status = tv_on_large_stack(derive, &job);
  if (status) {
    tv_graph_release(job.graph);
    return status;
  }
  *out_graph = job.graph;
  return TV_OK;
}

tv_status tv_api_write_packed(const tolva_model *model, FILE *stream, const char *path) {
  tv_variant *likely = NULL;
  TV_TRY(tv_variant_at_likely_shapes(model->main, model->declaration.choices, &likely));
  tv_status status =
      tv_weights_write_image(likely->model->options.weights, tv_micro_get()->name, stream, path);
  tv_variant_release(likely);
  return status;
}
