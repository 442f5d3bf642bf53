// Python's arguments as a tolva_request. Here None is the default, so a zero that would select the default in
// C is refused or translated.
#include <float.h>

#include "python/generation.h"
#include "python/values.h"

// Replaces a pending TypeError or OverflowError, and leaves any other exception.
static int refuse(tv_py_state *state, tv_status refusal) {
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_TypeError) &&
      !PyErr_ExceptionMatches(PyExc_OverflowError)) {
    tv_status_free(refusal);
    return -1;
  }
  PyErr_Clear();
  return tv_py_check(state, refusal);
}

static int refuse_type(tv_py_state *state, const char *name, const char *expected, PyObject *object) {
  const bool is_too_large = PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_OverflowError);
  if (PyErr_Occurred() && !is_too_large && !PyErr_ExceptionMatches(PyExc_TypeError)) {
    return -1;
  }
  PyErr_Clear();
  return tv_py_check(state, is_too_large ? tv_fail(TV_CONFIG_ERROR, "%s is out of range", name)
                                         : tv_fail(TV_CONFIG_ERROR, "%s has to be %s, but got %s", name,
                                                   expected, tv_py_type_phrase(object).text));
}

int tv_py_read_count(tv_py_state *state, const char *name, PyObject *object, int64_t least,
                     int64_t *out_count) {
  if (object == Py_None) {
    return 0;
  }
  const long long count = PyLong_AsLongLong(object);
  if (count == -1 && PyErr_Occurred()) {
    return refuse_type(state, name, "a whole number", object);
  }
  *out_count = count;
  return tv_py_check(state, count >= least
                                ? TV_OK
                                : tv_fail(TV_CONFIG_ERROR, "%s is %lld, but has to be at least %lld", name,
                                          count, (long long)least));
}

static int read_number(tv_py_state *state, const char *name, PyObject *object, double *out_number) {
  if (object == Py_None) {
    return 0;
  }
  *out_number = PyFloat_AsDouble(object);
  return *out_number == -1 && PyErr_Occurred() ? refuse_type(state, name, "a number", object) : 0;
}

static int read_ids(tv_py_state *state, const char *name, PyObject *tuple, int32_t *ids) {
  for (Py_ssize_t index = 0; index < PyTuple_Size(tuple); index++) {
    const long long id = PyLong_AsLongLong(PyTuple_GetItem(tuple, index));
    if ((id == -1 && PyErr_Occurred()) || id < INT32_MIN || id > INT32_MAX) {
      return refuse(state, tv_fail(TV_INPUT_ERROR, "%s[%zd] is not the id of a token", name, index));
    }
    ids[index] = (int32_t)id;
  }
  return 0;
}

static int read_tokens(tv_py_call *call, const char *name, PyObject *object, tolva_tokens *out_tokens) {
  if (object == Py_None) {
    return 0;
  }
  PyObject *tuple = PySequence_Tuple(object);
  if (!tuple) {
    return refuse(call->state, tv_fail(TV_INPUT_ERROR, "%s has to be a list of token ids", name));
  }
  int32_t *ids = TV_REGION_NEW(&call->region, int32_t, PyTuple_Size(tuple));
  *out_tokens = (tolva_tokens){ids, (size_t)PyTuple_Size(tuple)};
  const int result =
      ids ? read_ids(call->state, name, tuple, ids) : tv_py_check(call->state, tv_out_of_memory());
  Py_DECREF(tuple);
  return result;
}

static int read_input(const tv_py_generator *self, tv_py_call *call, size_t index, PyObject *item,
                      const char **out_name) {
  if (tv_py_read_input_name(call->state, PyTuple_GetItem(item, 0), &call->region, out_name) < 0) {
    return -1;
  }
  PyObject *value = PyTuple_GetItem(item, 1);
  for (size_t place = 0; place < TV_COUNT_OF(self->models) && self->models[place]; place++) {
    const tv_value *declared = tv_api_find_input(self->models[place], *out_name);
    if (declared) {
      return tv_py_call_feed(call, index, declared, value);
    }
  }
  return tv_py_to_tensor(call->state, value, TV_UNDEFINED, &call->inputs[index]->value);
}

static int read_inputs(const tv_py_generator *self, tv_py_call *call, PyObject *feed,
                       tolva_request *request) {
  if (feed == Py_None) {
    return 0;
  }
  PyObject *items = PyDict_Check(feed) ? PyDict_Items(feed) : NULL;
  if (!items) {
    return refuse_type(call->state, "inputs", "a dict", feed);
  }
  const size_t count = (size_t)PyList_Size(items);
  const char **names = TV_REGION_NEW(&call->region, const char *, count);
  int result = names ? tv_py_call_take_inputs(call, count) : tv_py_check(call->state, tv_out_of_memory());
  for (size_t index = 0; names && result == 0 && index < count; index++) {
    result = read_input(self, call, index, PyList_GetItem(items, (Py_ssize_t)index), &names[index]);
  }
  Py_DECREF(items);
  if (result == 0) {
    request->input_names = names;
    request->inputs = call->inputs;
    request->input_count = count;
  }
  return result;
}

static int read_callback(tv_py_state *state, const char *name, PyObject *object, PyObject **out_callback) {
  if (object != Py_None && !PyCallable_Check(object)) {
    return refuse_type(state, name, "a function", object);
  }
  *out_callback = object == Py_None ? NULL : Py_NewRef(object);
  return 0;
}

// Any whole number will do, of which the low 64 bits count.
static int read_seed(tv_py_state *state, PyObject *object, tolva_request *request) {
  request->has_seed = object != Py_None;
  request->seed = request->has_seed ? PyLong_AsUnsignedLongLongMask(object) : 0;
  return PyErr_Occurred() ? refuse_type(state, "seed", "a whole number", object) : 0;
}

typedef struct arguments {
  PyObject *prompt, *inputs, *max_tokens, *end_tokens, *suppress, *suppress_first, *temperature, *top_k,
      *top_p, *min_p, *repetition_penalty, *seed, *beams, *length_penalty, *logprobs, *on_logits,
      *should_stop;
} arguments;

static int parse(PyObject *positional, PyObject *keywords, arguments *given) {
  static char *names[] = {"",
                          "inputs",
                          "max_tokens",
                          "end_tokens",
                          "suppress",
                          "suppress_first",
                          "temperature",
                          "top_k",
                          "top_p",
                          "min_p",
                          "repetition_penalty",
                          "seed",
                          "beams",
                          "length_penalty",
                          "logprobs",
                          "on_logits",
                          "should_stop",
                          NULL};
  PyObject *const none = Py_None;
  *given = (arguments){none, none, none, none, none, none, none, none, none,
                       none, none, none, none, none, none, none, none};
  return PyArg_ParseTupleAndKeywords(positional, keywords, "O|$OOOOOOOOOOOOOOOO:start", names, &given->prompt,
                                     &given->inputs, &given->max_tokens, &given->end_tokens, &given->suppress,
                                     &given->suppress_first, &given->temperature, &given->top_k,
                                     &given->top_p, &given->min_p, &given->repetition_penalty, &given->seed,
                                     &given->beams, &given->length_penalty, &given->logprobs,
                                     &given->on_logits, &given->should_stop)
             ? 0
             : -1;
}

static int read_numbers(tv_py_state *state, const arguments *given, tolva_request *request) {
  request->top_p = request->repetition_penalty = request->length_penalty = 1;
  request->has_length_penalty = true;
  request->logprobs = given->logprobs != Py_None;
  if (tv_py_read_count(state, "max_tokens", given->max_tokens, 1, &request->max_tokens) < 0 ||
      tv_py_read_count(state, "top_k", given->top_k, 0, &request->top_k) < 0 ||
      tv_py_read_count(state, "beams", given->beams, 1, &request->beams) < 0 ||
      tv_py_read_count(state, "logprobs", given->logprobs, 0, &request->alternatives) < 0 ||
      read_number(state, "temperature", given->temperature, &request->temperature) < 0 ||
      read_number(state, "top_p", given->top_p, &request->top_p) < 0 ||
      read_number(state, "min_p", given->min_p, &request->min_p) < 0 ||
      read_number(state, "repetition_penalty", given->repetition_penalty, &request->repetition_penalty) < 0 ||
      read_number(state, "length_penalty", given->length_penalty, &request->length_penalty) < 0 ||
      read_seed(state, given->seed, request) < 0) {
    return -1;
  }
  request->top_p = request->top_p == 0 ? DBL_MIN : request->top_p;  // That leaves the likeliest token.
  return tv_py_check(state,
                     request->repetition_penalty == 0
                         ? tv_fail(TV_CONFIG_ERROR, "repetition_penalty is 0, but has to be above that")
                         : TV_OK);
}

static int create_reply(const tv_py_generator *self, tv_py_call *call, const arguments *given,
                        tv_py_reply *reply) {
  tv_py_state *state = self->state;
  tolva_request request = {.size = sizeof request, .user = reply};
  if (read_numbers(state, given, &request) < 0 ||
      read_tokens(call, "prompt", given->prompt, &request.prompt) < 0 ||
      read_tokens(call, "end_tokens", given->end_tokens, &request.end_tokens) < 0 ||
      read_tokens(call, "suppress", given->suppress, &request.suppress) < 0 ||
      read_tokens(call, "suppress_first", given->suppress_first, &request.suppress_first) < 0 ||
      read_inputs(self, call, given->inputs, &request) < 0 ||
      read_callback(state, "on_logits", given->on_logits, &reply->on_logits) < 0 ||
      read_callback(state, "should_stop", given->should_stop, &reply->should_stop) < 0) {
    return -1;
  }
  request.on_logits = reply->on_logits ? tv_py_on_logits : NULL;
  request.should_stop = reply->should_stop ? tv_py_should_stop : NULL;
  return tv_py_check(state, tolva_reply_create(self->generator, &request, &reply->reply));
}

PyObject *tv_py_generator_start(const tv_py_generator *self, PyObject *positional, PyObject *keywords) {
  arguments given;
  tv_py_reply *reply = parse(positional, keywords, &given) < 0
                           ? NULL
                           : (tv_py_reply *)PyType_GenericAlloc(self->state->reply_type, 0);
  if (!reply) {
    return NULL;
  }
  reply->state = self->state;
  tv_py_call call;
  tv_py_call_init(&call, self->state);
  if (create_reply(self, &call, &given, reply) < 0) {
    Py_CLEAR(reply);
  }
  tv_py_call_end(&call);
  return (PyObject *)reply;
}
