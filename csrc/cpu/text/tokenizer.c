// com.microsoft's Tokenizer, with which scikit-learn's text pipelines begin. Tokens are the longest matches
// of an expression, or else what is left between the matches of each separator in turn, or else single
// characters.
#include "base/checked.h"
#include "base/unicode.h"
#include "cpu/common/family.h"
#include "cpu/text/regex.h"
#include "tensor/strings.h"

// Listing a token or making its string, in simple operations and apart from its bytes.
#define TOKEN_COST 16

typedef struct tokenizer {
  tv_regex *patterns;
  int64_t pattern_count;
  bool separates;
  int64_t shortest;  // In code points.
  const tv_string *padding;
  const tv_string *marks[2];  // Before and after each row's tokens; or NULL.
} tokenizer;

typedef struct token {
  const char *begin;
  const char *end;
  int64_t row;
} token;

typedef TV_ARRAY(token) tokens;

static tv_status prepare_tokenizer(tv_prepare *prepare) {
  tokenizer *state = prepare->state;
  const tv_attribute *expression = tv_node_attribute(prepare->node, "tokenexp");
  const tv_attribute *separators = tv_node_attribute(prepare->node, "separators");
  const tv_attribute *padding = tv_node_attribute(prepare->node, "pad_value");
  if (!separators == !expression || (separators ? separators : expression)->count == 0) {
    return tv_fail(TV_MODEL_ERROR, "exactly one of the attributes 'tokenexp' and 'separators' must be given");
  }
  state->separates = separators && (separators->count > 1 || tv_string_length(separators->strings[0]) > 0);
  state->pattern_count = separators ? separators->count : 1;
  state->shortest = tv_max(tv_node_int(prepare->node, "mincharnum"), 1);
  state->patterns = TV_REGION_NEW(prepare->region, tv_regex, state->pattern_count);
  state->padding = tv_string_create(prepare->region, padding->text, (size_t)padding->count);
  bool allocated = state->patterns && state->padding;
  for (int side = 0; side < 2 && tv_node_int(prepare->node, "mark"); side++) {
    state->marks[side] = tv_string_create(prepare->region, side == 0 ? "\2" : "\3", 1);
    allocated = allocated && state->marks[side];
  }
  if (!allocated) {
    return tv_out_of_memory();
  }
  if (!state->separates) {
    const char *pattern = expression ? expression->text : "(?s).";
    return tv_regex_compile(pattern, strlen(pattern), prepare->region, state->patterns);
  }
  for (int64_t index = 0; index < state->pattern_count; index++) {
    const tv_string *pattern = separators->strings[index];
    TV_TRY(tv_regex_compile(tv_string_bytes(pattern), tv_string_length(pattern), prepare->region,
                            &state->patterns[index]));
  }
  return TV_OK;
}

static tv_status resize_tokenizer(tv_resize *resize) {
  const tokenizer *state = resize->state;
  for (int64_t index = 0; index < state->pattern_count; index++) {
    const size_t bytes = tv_regex_scratch_bytes(&state->patterns[index]);
    resize->scratch_bytes = bytes > resize->scratch_bytes ? bytes : resize->scratch_bytes;
  }
  return TV_OK;
}

static tv_status keep_if_long(const tokenizer *state, token piece, tokens *list) {
  int64_t length = 0;
  for (const char *cursor = piece.begin; cursor < piece.end && length < state->shortest; length++) {
    tv_utf8_read(&cursor, piece.end);
  }
  return length == state->shortest ? TV_ARRAY_PUSH(list, piece) : TV_OK;
}

static tv_status cut(const tv_call *call, const tv_regex *pattern, token text, tokens *list, tv_pace *pace) {
  const tokenizer *state = call->state;
  const char *gap = text.begin;
  for (const char *cursor = text.begin; cursor < text.end && !tv_pace_stops(pace, TOKEN_COST);) {
    const char *stop = tv_regex_match(pattern, text.begin, cursor, text.end, call->scratch, pace);
    if (!stop || stop == cursor) {
      tv_utf8_read(&cursor, text.end);
      continue;
    }
    TV_TRY(keep_if_long(
        state, state->separates ? (token){gap, cursor, text.row} : (token){cursor, stop, text.row}, list));
    gap = cursor = stop;
  }
  return state->separates ? keep_if_long(state, (token){gap, text.end, text.row}, list) : TV_OK;
}

static tv_status write_tokens(const tv_call *call, const tokens *list, tv_pace *pace) {
  const tokenizer *state = call->state;
  const int64_t marks = state->marks[0] != NULL;
  int64_t width = 0;
  for (size_t first = 0, index = 0; index < list->count; index++) {
    first = list->items[index].row == list->items[first].row ? first : index;
    width = tv_max(width, (int64_t)(index - first) + 1 + 2 * marks);
  }
  tv_tensor shape = *call->inputs[0];
  shape.dims[shape.rank] = width;
  TV_TRY(tv_call_allocate(call, 0, shape.rank + 1, shape.dims));
  size_t next = 0;
  for (int64_t row = 0; row < tv_tensor_count(&shape) && width > 0 && !tv_pace_stops(pace, width); row++) {
    const tv_string **strings = (const tv_string **)call->outputs[0]->data + row * width;
    int64_t place = marks;
    strings[0] = state->marks[0];
    for (; next < list->count && list->items[next].row == row; next++) {
      const token piece = list->items[next];
      if (tv_pace_stops(pace, TOKEN_COST + (piece.end - piece.begin))) {
        return TV_OK;
      }
      strings[place] = tv_string_create(call->strings, piece.begin, (size_t)(piece.end - piece.begin));
      if (!strings[place++]) {
        return tv_out_of_memory();
      }
    }
    for (const int64_t end = place; place < width; place++) {
      strings[place] = marks && place == end ? state->marks[1] : state->padding;
    }
  }
  return TV_OK;
}

// Each pattern refines one list into the other.
static tv_status tokenize(const tv_call *call, tokens lists[2]) {
  const tokenizer *state = call->state;
  tv_pace pace = {.team = call->team};
  for (int64_t row = 0; row < tv_tensor_count(call->inputs[0]) && !tv_pace_stops(&pace, TOKEN_COST); row++) {
    const tv_string *text = ((const tv_string *const *)call->inputs[0]->data)[row];
    TV_TRY(TV_ARRAY_PUSH(
        lists, (token){tv_string_bytes(text), tv_string_bytes(text) + tv_string_length(text), row}));
  }
  for (int64_t pass = 0; pass < state->pattern_count; pass++) {
    tokens *source = &lists[pass % 2];
    for (size_t index = 0; index < source->count && !tv_pace_stops(&pace, TOKEN_COST); index++) {
      TV_TRY(cut(call, &state->patterns[pass], source->items[index], &lists[1 - pass % 2], &pace));
    }
    source->count = 0;
  }
  TV_TRY(tv_team_outcome(call->team));
  return write_tokens(call, &lists[state->pattern_count % 2], &pace);
}

static tv_status run_tokenizer(const tv_call *call) {
  tokens lists[2] = {{0}};
  tv_status status = tokenize(call, lists);
  tv_free(lists[0].items);
  tv_free(lists[1].items);
  return status;
}

static const tv_kernel kernels[] = {
    {.op = "Tokenizer",
     .domain = "com.microsoft",
     .state_size = sizeof(tokenizer),
     .prepare = prepare_tokenizer,
     .resize = resize_tokenizer,
     .run = run_tokenizer},
};

TV_DEFINE_KERNELS(tokenizer, kernels);
