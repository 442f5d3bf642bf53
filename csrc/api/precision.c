#include "api/precision.h"

#include <string.h>

#include "base/log.h"
#include "formats/io/file.h"
#include "passes/precision/rules.h"
#include "tensor/encoding.h"

enum { MAX_CONFIG_BYTES = 64 << 20 };

static bool sets_precision(const tolva_model_options *options) {
  return options->precision || options->rule_count > 0 || options->config_path || options->config_text;
}

static bool sets_weights(const tolva_model_options *options) {
  return options->weights || options->weights_rule_count > 0;
}

bool tv_api_has_rules(const tolva_model_options *options) {
  return sets_precision(options) || sets_weights(options);
}

static tv_status read_config_file(const char *path, tv_precision_rules *rules) {
  tv_file *file = NULL;
  tv_blob *text = NULL;
  TV_TRY(tv_file_open(path, TV_FILE_HELD, &file));
  tv_status status = tv_file_size(file) <= MAX_CONFIG_BYTES
                         ? tv_file_read(file, 0, tv_file_size(file), 1, &text)
                         : tv_fail(TV_CONFIG_ERROR, "it is too large to be a config file");
  status = status ? status : tv_precision_parse_config(rules, text->data, text->size);
  tv_blob_release(text);
  tv_file_release(file);
  return tv_status_context(status, "%s", path);
}

static tv_status read_config(const tolva_model_options *options, tv_precision_rules *rules) {
  if (options->config_path) {
    TV_TRY(tv_status_recode(read_config_file(options->config_path, rules), TV_MODEL_ERROR, TV_CONFIG_ERROR));
  }
  if (!options->config_text) {
    return TV_OK;
  }
  const size_t length = options->config_length ? options->config_length : strlen(options->config_text);
  return tv_precision_parse_config(rules, options->config_text, length);
}

typedef struct warning {
  const tolva_model_options *options;
  const char *message;
} warning;

static tv_status warn(void *context) {
  const warning *job = context;
  if (job->options->warn) {
    job->options->warn(job->options->user, job->message);
  } else {
    tv_log(TV_LOG_WARNING, "%s", job->message);
  }
  return TV_OK;
}

static tv_status add_rule(tv_precision_rules *rules, const char *nodes, const char *precision) {
  tv_precision_rule rule = {.key = nodes};
  TV_TRY(tv_precision_parse_dtype(precision, &rule.dtype));
  return tv_precision_add_rule(rules, rule);
}

static tv_status add_each(tv_status (*add)(tv_precision_rules *rules, const char *nodes, const char *asked),
                          const tolva_precision_rule *given, size_t count, tv_precision_rules *rules) {
  for (size_t index = 0; index < count; index++) {
    const tolva_precision_rule rule = given[index];
    TV_REQUIRE(rule.nodes);
    TV_REQUIRE(rule.precision);
    TV_TRY(add(rules, rule.nodes, rule.precision));
  }
  return TV_OK;
}

static tv_status read_rules(const tolva_model_options *options, tv_precision_rules *rules) {
  TV_TRY(read_config(options, rules));
  for (size_t index = 0; index < rules->warnings.count; index++) {
    TV_TRY(tv_on_own_stack(warn, &(warning){options, rules->warnings.items[index]}));
  }
  TV_TRY(options->precision ? add_rule(rules, NULL, options->precision) : TV_OK);
  TV_REQUIRE_LIST(options->rules, options->rule_count);
  return add_each(add_rule, options->rules, options->rule_count, rules);
}

static tv_status add_weights_rule(tv_precision_rules *rules, const char *nodes, const char *weights) {
  tv_encoding asked;
  TV_TRY(tv_encoding_parse_option(weights, &asked));
  return tv_precision_add_rule(
      rules, (tv_precision_rule){.key = nodes, .dtype = asked.dtype, .block = (int)asked.block});
}

static tv_status read_weights_rules(const tolva_model_options *options, tv_precision_rules *rules) {
  TV_TRY(add_weights_rule(rules, NULL, options->weights));
  TV_REQUIRE_LIST(options->weights_rules, options->weights_rule_count);
  return add_each(add_weights_rule, options->weights_rules, options->weights_rule_count, rules);
}

static tv_status apply(tv_status (*read)(const tolva_model_options *options, tv_precision_rules *rules),
                       tv_status (*write)(const tv_precision_rules *rules, tv_graph *graph),
                       const tolva_model_options *options, tv_graph *graph) {
  tv_precision_rules rules = {0};
  tv_status status = read(options, &rules);
  status = status ? status : write(&rules, graph);
  tv_region_free(&rules.region);
  return status;
}

tv_status tv_api_apply_rules(const tolva_model_options *options, tv_graph *graph) {
  TV_TRY(sets_precision(options) ? apply(read_rules, tv_precision_apply, options, graph) : TV_OK);
  return sets_weights(options) ? apply(read_weights_rules, tv_weights_rules_apply, options, graph) : TV_OK;
}
