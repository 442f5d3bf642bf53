#include "runtime/model.h"

#include "cpu/micro/micro.h"
#include "graph/detach.h"
#include "passes/precision/narrow_weights.h"
#include "passes/precision/source_weights.h"
#include "runtime/compile.h"

static tv_status adopt_source(tv_model *model, tv_graph *source, tv_team *team) {
  const tv_compile_options *options = &model->options;
  if (tv_graph_awaits_narrowing(source)) {
    TV_TRY(tv_narrow_source(source, team, &model->source));
  } else {
    model->source = tv_graph_retain(source);
  }
  const bool rounds = options->optimize && options->devices->count == 0;
  TV_TRY(rounds ? tv_round_for_precision(options, false, &model->source) : TV_OK);
  model->is_rounded = tv_weights_identity(model->source) != tv_weights_identity(source);
  return TV_OK;
}

tv_status tv_model_create(tv_graph *source, tv_context *context, const tv_compile_options *options,
                          tv_model **out_model) {
  tv_model *model = tv_allocate(1, sizeof *model);
  if (!model) {
    return tv_out_of_memory();
  }
  atomic_init(&model->references, 1);
  model->context = tv_context_retain(context);
  model->allocator = tv_allocator_retain(context->allocator);
  model->options = *options;
  model->options.kernels.winograd &= options->optimize;
  model->options.threads = context->threads;
  model->options.parallel = context->parallel;
  model->options.user_kernels = tv_user_kernels_now(context->provider.text);
  model->options.devices = &context->devices;
  model->options.weights = NULL;
  tv_status status = tv_weights_create(true, &model->options.weights);
  // Rounding computes, so it gets the floating-point mode that runs have.
  tv_team team = {0};
  tv_thread_settings saved = tv_team_enter(&team, tv_graph_awaits_narrowing(source) ? context->pool : NULL);
  status = status ? status : adopt_source(model, source, &team);
  tv_team_leave(&team, saved);
  if (!status && !model->allocator) {
    status = tv_allocator_create(0, 0, &model->allocator);
  }
  if (status) {
    tv_model_release(model);
    return status;
  }
  tv_blob *image = atomic_exchange(&source->packed_weights, NULL);
  tv_weights_use_image(model->options.weights, image, tv_micro_get()->name);
  tv_blob_release(image);
  *out_model = model;
  return TV_OK;
}

tv_status tv_model_detach(const tv_model *model) {
  tv_weights_trim_image(model->options.weights);
  return tv_graph_detach(model->source);
}

tv_model *tv_model_retain(tv_model *model) {
  atomic_fetch_add(&model->references, 1);
  return model;
}

void tv_model_release(tv_model *model) {
  if (model && atomic_fetch_sub(&model->references, 1) == 1) {
    tv_weights_release(model->options.weights);
    tv_allocator_release(model->allocator);
    tv_context_release(model->context);
    tv_graph_release(model->source);
    tv_free(model);
  }
}

void tv_session_begin(tv_session *session, const tv_model *model) {
  session->team = (tv_team){0};
  session->run =
      (tv_run){.team = &session->team, .allocator = model->allocator, .strings.payer = model->allocator};
  session->saved = tv_team_enter(&session->team, model->context->pool);
}

void tv_session_end(tv_session *session) {
  tv_status_free(session->team.interruption);
  tv_team_leave(&session->team, session->saved);
  tv_region_free(&session->run.strings);
}
