#include "generate/request.h"

#include <float.h>
#include <math.h>

#include "base/checked.h"

enum { MOST_BEAMS = 1024 };

static tv_status check_tokens(const char *name, tolva_tokens tokens, int64_t vocabulary) {
  if (!tokens.ids && tokens.count > 0) {
    return tv_api_null(name);
  }
  for (size_t index = 0; index < tokens.count; index++) {
    if (tokens.ids[index] < 0 || tokens.ids[index] >= vocabulary) {
      return tv_fail(TV_INPUT_ERROR, "%s[%zu] is %d, but the model's tokens go from 0 to %lld", name, index,
                     (int)tokens.ids[index], (long long)vocabulary - 1);
    }
  }
  return TV_OK;
}

static tv_status check_prompt(tolva_tokens prompt, int64_t vocabulary, int64_t context_length) {
  if (prompt.count == 0) {
    return tv_fail(TV_INPUT_ERROR, "the prompt has no tokens");
  }
  if (context_length > 0 && prompt.count >= (size_t)context_length) {
    return tv_fail(TV_LIMIT_ERROR,
                   "the prompt has %zu tokens, which leaves no room for a reply in a context of %lld",
                   prompt.count, (long long)context_length);
  }
  return check_tokens("prompt", prompt, vocabulary);
}

static tv_status check_numbers(const tolva_request *request, int64_t vocabulary) {
  const struct {
    const char *name;
    double value;
    double most;
  } numbers[] = {
      {"max_tokens", (double)request->max_tokens, DBL_MAX},
      {"repetition_penalty", request->repetition_penalty, DBL_MAX},
      {"temperature", request->temperature, DBL_MAX},
      {"top_k", (double)request->top_k, DBL_MAX},
      {"top_p", request->top_p, 1},
      {"min_p", request->min_p, 1},
      {"beams", (double)request->beams, MOST_BEAMS},
      {"the number of alternatives in logprobs", (double)request->alternatives, (double)vocabulary},
  };
  for (size_t index = 0; index < TV_COUNT_OF(numbers); index++) {
    const double value = numbers[index].value;
    const double most = numbers[index].most;
    if (!isfinite(value) || value < 0) {
      return tv_fail(TV_CONFIG_ERROR, "%s is %.15g, but %s", numbers[index].name, value,
                     isfinite(value) ? "cannot be negative" : "has to be a finite number");
    }
    if (value > most) {
      return tv_fail(TV_CONFIG_ERROR, "%s is %.15g, but can be at most %.15g", numbers[index].name, value,
                     most);
    }
  }
  if (request->has_length_penalty && !isfinite(request->length_penalty)) {
    return tv_fail(TV_CONFIG_ERROR, "length_penalty is %g, but has to be a finite number",
                   request->length_penalty);
  }
  if (request->beams > 1 && request->temperature > 0) {
    return tv_fail(TV_CONFIG_ERROR, "a search with %lld beams draws nothing, so its temperature has to be 0",
                   (long long)request->beams);
  }
  return TV_OK;
}

static tv_status copy_tokens(const char *name, tolva_tokens *tokens, int64_t vocabulary, tv_region *region) {
  TV_TRY(check_tokens(name, *tokens, vocabulary));
  if (tokens->count == 0) {
    return TV_OK;
  }
  tokens->ids = tv_region_copy(region, tokens->ids, tokens->count, sizeof *tokens->ids);
  return tokens->ids ? TV_OK : tv_out_of_memory();
}

static tv_status copy_inputs(tolva_request *request, tolva_array *const *inputs, tv_region *region) {
  const char *const *given_names = request->input_names;
  TV_REQUIRE_LIST(inputs, request->input_count);
  TV_TRY(tv_api_check_names("input_names", given_names, request->input_count));
  const char **names = TV_REGION_NEW(region, const char *, request->input_count);
  tolva_array **copies = TV_REGION_NEW(region, tolva_array *, request->input_count);
  if (!names || !copies) {
    return tv_out_of_memory();
  }
  request->input_names = names;
  request->inputs = copies;
  for (size_t index = 0; index < request->input_count; index++) {
    if (!inputs[index] || !tv_api_has_numbers(&inputs[index]->value)) {
      return tv_fail(TV_INPUT_ERROR, "input '%s' has to be a tensor of numbers", given_names[index]);
    }
    tv_tensor copy;
    TV_TRY(tv_tensor_clone(&inputs[index]->value, NULL, &copy));
    TV_TRY(tv_api_array(&copy, &copies[index]));
    names[index] = tv_region_text(region, given_names[index], strlen(given_names[index]));
    if (!names[index]) {
      return tv_out_of_memory();
    }
  }
  return TV_OK;
}

static void fill_in_defaults(tolva_request *request, int64_t context_length) {
  const int64_t room = context_length > 0 ? context_length - (int64_t)request->prompt.count : INT64_MAX;
  request->max_tokens = request->max_tokens > 0 ? tv_min(request->max_tokens, room) : room;
  request->repetition_penalty = request->repetition_penalty > 0 ? request->repetition_penalty : 1;
  request->beams = tv_max(request->beams, 1);
  request->length_penalty = request->has_length_penalty ? request->length_penalty : 1;
  request->logprobs = request->logprobs || request->alternatives > 0;
}

tv_status tv_request_read(const tolva_request *given, int64_t vocabulary, int64_t context_length,
                          tv_region *region, tolva_request *out_request) {
  tolva_request request;
  *out_request = (tolva_request){0};
  TV_TRY(tv_api_read_options(given, &request, sizeof request));
  TV_TRY(check_prompt(request.prompt, vocabulary, context_length));
  TV_TRY(check_numbers(&request, vocabulary));
  TV_TRY(copy_tokens("end_tokens", &request.end_tokens, vocabulary, region));
  TV_TRY(copy_tokens("suppress", &request.suppress, vocabulary, region));
  TV_TRY(copy_tokens("suppress_first", &request.suppress_first, vocabulary, region));
  fill_in_defaults(&request, context_length);
  *out_request = request;
  out_request->inputs = NULL;
  return copy_inputs(out_request, request.inputs, region);
}

void tv_request_release_inputs(tolva_request *request) {
  for (size_t index = 0; request->inputs && index < request->input_count; index++) {
    tolva_array_release(request->inputs[index]);
  }
  request->inputs = NULL;
}
