// Models: their life, resizing, and what they tell of their inputs and outputs.
#include "api/model.h"

#include <string.h>

#include "api/binding.h"

static tv_status show_symbol(tv_dim dim, tv_region *region, const char **out_symbol) {
  tv_text text = {0};
  tv_dim_print(dim, &text);
  *out_symbol = text.failed ? NULL : tv_region_text(region, tv_text_get(&text), text.length);
  tv_text_free(&text);
  return *out_symbol ? TV_OK : tv_out_of_memory();
}

static tv_status show_port(const char *name, size_t index, const tv_type *type, tv_region *region,
                           tolva_port *out_port) {
  *out_port = (tolva_port){.size = sizeof *out_port,
                           .name = name,
                           .index = index,
                           .kind = type->kind,
                           .dtype = type->dtype,
                           .key_dtype = type->key_dtype,
                           .optional = type->optional,
                           .shape.rank = type->shape.rank};
  for (int axis = 0; axis < type->shape.rank; axis++) {
    const tv_dim dim = type->shape.dims[axis];
    out_port->shape.dims[axis] = tv_dim_is_known(dim) ? dim.value : TOLVA_UNKNOWN;
    if (!tv_dim_is_known(dim) && tv_dim_is_determined(dim)) {
      TV_TRY(show_symbol(dim, region, &out_port->symbols[axis]));
    }
  }
  return TV_OK;
}

static tv_status show_ports(tolva_model *self) {
  const tv_graph *graph = self->main->graph;
  self->inputs = TV_REGION_NEW(&self->region, tolva_port, graph->inputs.count);
  self->outputs = TV_REGION_NEW(&self->region, tolva_port, graph->outputs.count);
  if (!self->inputs || !self->outputs) {
    return tv_out_of_memory();
  }
  for (size_t index = 0; index < graph->inputs.count; index++) {
    const tv_value *input = graph->inputs.items[index];
    TV_TRY(show_port(input->name, index, &input->fact.type, &self->region, &self->inputs[index]));
  }
  for (size_t index = 0; index < graph->outputs.count; index++) {
    TV_TRY(show_port(graph->outputs.items[index].name, index, &self->main->output_types[index], &self->region,
                     &self->outputs[index]));
  }
  return TV_OK;
}

static tv_status compile(tolva_model *self, tv_model *model) {
  TV_TRY(tv_variant_create(model, &(tv_variant_spec){.inputs = self->declaration.choices}, &self->main));
  return show_ports(self);
}

tv_status tv_api_model(tv_model *model, const tv_declared_inputs *earlier, const tolva_input_shape *shapes,
                       size_t shape_count, tolva_model **out_model) {
  static atomic_uint_fast64_t families;
  tolva_model *self = tv_allocate(1, sizeof *self);
  if (!self) {
    return tv_out_of_memory();
  }
  atomic_init(&self->references, 1);
  self->family = atomic_fetch_add(&families, 1);
  self->source = model->source;
  tv_status status = tv_declared_inputs_read(&self->declaration, model->source, earlier, shapes, shape_count);
  status = status ? status : compile(self, model);
  if (status) {
    tolva_model_release(self);
    return status;
  }
  *out_model = self;
  return TV_OK;
}

typedef struct resizing {
  const tolva_model *model;
  const tolva_input_shape *shapes;
  size_t shape_count;
  tolva_model **out_model;
} resizing;

static tv_status resize(void *context) {
  const resizing *job = context;
  TV_TRY(tv_api_model(job->model->main->model, &job->model->declaration, job->shapes, job->shape_count,
                      job->out_model));
  (*job->out_model)->family = job->model->family;
  return TV_OK;
}

tolva_error *tolva_model_resize(const tolva_model *model, const tolva_input_shape *shapes, size_t shape_count,
                                tolva_model **out_model) {
  TV_REQUIRE_OUT(out_model);
  TV_REQUIRE(model);
  return tv_on_large_stack(resize, &(resizing){model, shapes, shape_count, out_model});
}

tolva_model *tolva_model_retain(tolva_model *model) {
  if (model) {
    atomic_fetch_add(&model->references, 1);
  }
  return model;
}

void tolva_model_release(tolva_model *model) {
  if (model && atomic_fetch_sub(&model->references, 1) == 1) {
    tv_variant_cache_free(&model->others);
    tv_variant_release(model->main);
    tv_declared_inputs_free(&model->declaration);
    tv_region_free(&model->region);
    tv_free(model);
  }
}

size_t tolva_model_input_count(const tolva_model *model) {
  return model ? model->main->graph->inputs.count : 0;
}

size_t tolva_model_output_count(const tolva_model *model) {
  return model ? model->main->graph->outputs.count : 0;
}

const tolva_port *tolva_model_input(const tolva_model *model, size_t index) {
  return index < tolva_model_input_count(model) ? &model->inputs[index] : NULL;
}

const tolva_port *tolva_model_output(const tolva_model *model, size_t index) {
  return index < tolva_model_output_count(model) ? &model->outputs[index] : NULL;
}

static const tolva_port *find_port(const tolva_port *ports, size_t count, const char *name) {
  for (size_t index = 0; name && index < count; index++) {
    if (strcmp(ports[index].name, name) == 0) {
      return &ports[index];
    }
  }
  return NULL;
}

const tolva_port *tolva_model_input_named(const tolva_model *model, const char *name) {
  return model ? find_port(model->inputs, tolva_model_input_count(model), name) : NULL;
}

const tolva_port *tolva_model_output_named(const tolva_model *model, const char *name) {
  return model ? find_port(model->outputs, tolva_model_output_count(model), name) : NULL;
}

const char *tolva_model_metadata(const tolva_model *model, const char *key) {
  // Where a file repeats a key, the last value counts.
  for (size_t index = model && key ? model->source->metadata.count : 0; index-- > 0;) {
    if (strcmp(model->source->metadata.items[index].key, key) == 0) {
      return model->source->metadata.items[index].value;
    }
  }
  return NULL;
}

const tv_variant *tv_api_main_variant(const tolva_model *model) {
  return model->main;
}

const tv_value *tv_api_find_input(const tolva_model *model, const char *name) {
  size_t index = 0;
  return tv_declared_inputs_find(&model->declaration, name, &index) ? model->source->inputs.items[index]
                                                                    : NULL;
}
