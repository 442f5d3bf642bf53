// _core.Reply: a tolva_reply, with the Python functions that it calls.
#include "python/generation.h"
#include "python/values.h"

// Callbacks get copies, which they may keep.
static PyObject *copy_vector(tv_py_state *state, tv_dtype dtype, const void *data, size_t count) {
  tv_tensor vector;
  if (tv_py_check(state, tv_tensor_init(&vector, dtype, 1, &(int64_t){(int64_t)count})) < 0) {
    return NULL;
  }
  vector.data = (void *)data;
  return tv_py_copy_value(state, &vector);
}

typedef struct question {
  const tv_py_reply *self;
  tolva_tokens tokens;
  float *logits;
  size_t vocabulary;
  bool stops;
} question;

static int take_logits(const question *asked, PyObject *object) {
  tv_py_state *state = asked->self->state;
  tv_tensor logits = {0};
  PyObject *owner = NULL;
  int result =
      tv_py_to_value(state, object, &(tv_type){.kind = TV_TENSOR, .dtype = TV_FLOAT32}, &logits, &owner);
  if (result == 0 && (logits.rank != 1 || logits.dims[0] != (int64_t)asked->vocabulary)) {
    result = tv_py_check(
        state, tv_fail(TV_INPUT_ERROR, "expected None or a vector of %zu logits", asked->vocabulary));
  }
  if (result == 0) {
    memcpy(asked->logits, logits.data, asked->vocabulary * sizeof(float));
  } else {
    tv_py_error_context(state, "the result of on_logits");
  }
  tv_tensor_release(&logits);
  Py_XDECREF(owner);
  return result;
}

static tv_status call_on_logits(void *context) {
  const question *asked = context;
  tv_py_state *state = asked->self->state;
  PyObject *tokens = copy_vector(state, TV_INT32, asked->tokens.ids, asked->tokens.count);
  PyObject *logits = tokens ? copy_vector(state, TV_FLOAT32, asked->logits, asked->vocabulary) : NULL;
  PyObject *result =
      logits ? PyObject_CallFunctionObjArgs(asked->self->on_logits, tokens, logits, NULL) : NULL;
  tv_status status =
      result && take_logits(asked, result == Py_None ? logits : result) == 0 ? TV_OK : tv_py_catch();
  Py_XDECREF(result);
  Py_XDECREF(logits);
  Py_XDECREF(tokens);
  return status;
}

static tv_status call_should_stop(void *context) {
  question *asked = context;
  PyObject *tokens = copy_vector(asked->self->state, TV_INT32, asked->tokens.ids, asked->tokens.count);
  PyObject *result = tokens ? PyObject_CallFunctionObjArgs(asked->self->should_stop, tokens, NULL) : NULL;
  const int truth = result ? PyObject_IsTrue(result) : -1;
  tv_status status = truth < 0 ? tv_py_catch() : TV_OK;
  asked->stops = truth > 0;
  Py_XDECREF(result);
  Py_XDECREF(tokens);
  return status;
}

// An exception goes to the call that advances the reply.
static bool ask(tv_work work, question *asked) {
  tv_py_call *call = asked->self->claim.call;
  call->raised = call->raised ? call->raised : tv_py_call_back(work, asked);
  return !call->raised;
}

bool tv_py_on_logits(void *reply, tolva_tokens tokens, float *logits, size_t vocabulary) {
  return ask(call_on_logits, &(question){reply, tokens, .logits = logits, .vocabulary = vocabulary});
}

tolva_verdict tv_py_should_stop(void *reply, tolva_tokens tokens) {
  question asked = {reply, tokens, .stops = false};
  if (!ask(call_should_stop, &asked)) {
    return TOLVA_CANCEL;
  }
  return asked.stops ? TOLVA_STOP : TOLVA_GO_ON;
}

static int reply_traverse(tv_py_reply *self, visitproc visit, void *arg) {
  Py_VISIT(Py_TYPE((PyObject *)self));
  Py_VISIT(self->on_logits);
  Py_VISIT(self->should_stop);
  return 0;
}

// The C reply goes too, since it would call what is gone.
static int reply_clear(tv_py_reply *self) {
  tolva_reply *reply = self->reply;
  self->reply = NULL;
  tolva_reply_release(reply);
  Py_CLEAR(self->on_logits);
  Py_CLEAR(self->should_stop);
  return 0;
}

static void reply_dealloc(tv_py_reply *self) {
  PyObject_GC_UnTrack(self);
  reply_clear(self);
  tv_py_free_instance((PyObject *)self);
}

// Making an object may run a finaliser, and so another thread. So each item is read anew, and before that.

static PyObject *token_at(const tv_py_reply *self, size_t index) {
  return PyLong_FromLong(tolva_reply_tokens(self->reply).ids[index]);
}

static PyObject *alternative(tv_py_state *Py_UNUSED(state), const void *entries, size_t index) {
  const tolva_logprob entry = ((const tolva_logprob *)entries)[1 + index];
  return Py_BuildValue("id", (int)entry.token, (double)entry.logprob);
}

static PyObject *logprobs_at(const tv_py_reply *self, size_t index) {
  const size_t count = (size_t)self->reply->request.alternatives;
  tolva_logprob *entries = tv_allocate(1 + count, sizeof *entries);
  if (!entries) {
    return tv_py_no_memory();
  }
  memcpy(entries, tolva_reply_logprobs(self->reply, index), (1 + count) * sizeof *entries);
  PyObject *tuple = tv_py_tuple_of(self->state, alternative, entries, count);
  PyObject *list = tuple ? PySequence_List(tuple) : NULL;
  PyObject *result = list ? Py_BuildValue("dN", (double)entries[0].logprob, list) : NULL;
  Py_XDECREF(tuple);
  tv_free(entries);
  return result;
}

static PyObject *list_from(const tv_py_reply *self, PyObject *arguments,
                           PyObject *(*item_at)(const tv_py_reply *self, size_t index)) {
  Py_ssize_t start = 0;
  if (!PyArg_ParseTuple(arguments, "|n", &start)) {
    return NULL;
  }
  PyObject *list = PyList_New(0);
  for (size_t index = start > 0 ? (size_t)start : 0; list; index++) {
    const bool is_readable = tv_py_check_claim(self->state, &self->claim, "reply") == 0;
    if (is_readable && index >= tolva_reply_tokens(self->reply).count) {
      break;
    }
    PyObject *item = is_readable ? item_at(self, index) : NULL;
    if (!item || PyList_Append(list, item) < 0) {
      Py_CLEAR(list);
    }
    Py_XDECREF(item);
  }
  return list;
}

static PyObject *reply_tokens(const tv_py_reply *self, PyObject *arguments) {
  return list_from(self, arguments, token_at);
}

static PyObject *reply_logprobs(const tv_py_reply *self, PyObject *arguments) {
  return self->reply && self->reply->request.logprobs ? list_from(self, arguments, logprobs_at)
                                                      : Py_NewRef(Py_None);
}

static PyObject *reply_finish_reason(const tv_py_reply *self, void *Py_UNUSED(closure)) {
  static const char *const reasons[] = {[TOLVA_FINISH_STOP] = "stop", [TOLVA_FINISH_LENGTH] = "length"};
  return tv_py_check_claim(self->state, &self->claim, "reply") < 0
             ? NULL
             : Py_BuildValue("z", reasons[tolva_reply_finish(self->reply)]);
}

static PyObject *reply_reused(const tv_py_reply *self, void *Py_UNUSED(closure)) {
  return tv_py_check_claim(self->state, &self->claim, "reply") < 0
             ? NULL
             : PyLong_FromSize_t(tolva_reply_reused(self->reply));
}

static PyMethodDef reply_methods[] = {
    {"tokens", TV_PY_METHOD(reply_tokens), METH_VARARGS,
     "tokens(start=0, /)\n--\n\nThe new tokens from `start` on."},
    {"logprobs", TV_PY_METHOD(reply_logprobs), METH_VARARGS,
     "logprobs(start=0, /)\n--\n\nFor each of those: its log-probability, and the likeliest tokens with "
     "theirs."},
    {0},
};

static PyGetSetDef reply_attributes[] = {
    {"finish_reason", (getter)(void (*)(void))reply_finish_reason, NULL, "'stop', 'length' or None.", NULL},
    {"reused", (getter)(void (*)(void))reply_reused, NULL, "Tokens of the prompt that were not read.", NULL},
    {0},
};

PyType_Spec tv_py_reply_spec = {
    .name = "tolva._core.Reply",
    .basicsize = sizeof(tv_py_reply),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, (void *)reply_dealloc},
                             {Py_tp_traverse, (void *)reply_traverse},
                             {Py_tp_clear, (void *)reply_clear},
                             {Py_tp_methods, reply_methods},
                             {Py_tp_getset, reply_attributes},
                             {0}},
};
