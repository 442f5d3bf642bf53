// _core.Generator: a tolva_generator.
#include "python/generation.h"

static int retain_model(tv_py_state *state, PyObject *object, tolva_model **out_model) {
  if (!PyObject_TypeCheck(object, state->model_type)) {
    PyErr_Format(PyExc_TypeError, "expected a model, but got %s", tv_py_type_phrase(object).text);
    return -1;
  }
  *out_model = tv_py_model_retain((tv_py_model *)object);
  return *out_model ? 0 : -1;
}

typedef struct creation {
  tv_py_generator *self;
  tolva_generator_options options;
} creation;

static tv_status create(void *context) {
  creation *job = context;
  job->options.first = job->self->models[1];
  TV_TRY(tolva_generator_create(job->self->models[0], &job->options, &job->self->generator));
  tv_heap_trim();  // Loading a tokenizer leaves more garbage than the tokenizer's own size.
  return TV_OK;
}

static PyObject *generator_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
  static char *names[] = {"", "first", "cache", "chunk", "context_length", "max_sequences", NULL};
  tv_py_state *state = tv_py_state_of(type);
  PyObject *model = NULL;
  PyObject *first = Py_None;
  PyObject *chunk = Py_None;
  PyObject *context_length = Py_None;
  PyObject *max_sequences = Py_None;
  creation job = {.options = {.size = sizeof job.options}};
  if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O|$OzOOO:Generator", names, &model, &first,
                                   &job.options.cache, &chunk, &context_length, &max_sequences) ||
      tv_py_read_count(state, "chunk", chunk, 1, &job.options.chunk) < 0 ||
      tv_py_read_count(state, "context_length", context_length, 1, &job.options.context_length) < 0 ||
      tv_py_read_count(state, "max_sequences", max_sequences, 1, &job.options.max_sequences) < 0) {
    return NULL;
  }
  tv_py_generator *self = job.self = (tv_py_generator *)PyType_GenericAlloc(type, 0);
  if (!self) {
    return NULL;
  }
  self->state = state;
  if (retain_model(state, model, &self->models[0]) < 0 ||
      (first != Py_None && retain_model(state, first, &self->models[1]) < 0) ||
      tv_py_check(state, tv_py_without_gil(create, &job)) < 0) {
    Py_DECREF(self);
    return NULL;
  }
  return (PyObject *)self;
}

static void generator_dealloc(tv_py_generator *self) {
  tolva_generator_release(self->generator);
  tolva_model_release(self->models[0]);
  tolva_model_release(self->models[1]);
  tv_py_free_instance((PyObject *)self);
}

static int refuse_claimed(tv_py_state *state, const char *noun) {
  return tv_py_check(state, tv_fail(TV_RUN_ERROR, "the %s is in the middle of another call", noun));
}

int tv_py_check_claim(tv_py_state *state, const tv_py_claim *claim, const char *noun) {
  return claim->call && claim->thread != PyThread_get_thread_ident() ? refuse_claimed(state, noun) : 0;
}

int tv_py_lay_claim(tv_py_call *call, tv_py_claim *claim, const char *noun) {
  if (claim->call && claim->call != call) {
    return refuse_claimed(call->state, noun);
  }
  *claim = (tv_py_claim){call, PyThread_get_thread_ident()};
  return 0;
}

typedef struct advance {
  tv_py_call call;
  tolva_generator *generator;
  PyObject *objects;  // A tuple, which keeps the replies alive whatever a hook does.
  tolva_reply **replies;
  size_t count;  // Of those that are claimed.
  long long tokens;
  tv_py_profiler *profiler;  // Once it is claimed.
} advance;

static int claim_all(advance *job, PyObject *profiler) {
  tv_py_call *call = &job->call;
  const size_t count = (size_t)PyTuple_Size(job->objects);
  job->replies = TV_REGION_NEW(&call->region, tolva_reply *, count);
  if (!job->replies) {
    return tv_py_check(call->state, tv_out_of_memory());
  }
  while (job->count < count) {
    PyObject *item = PyTuple_GetItem(job->objects, (Py_ssize_t)job->count);
    if (!PyObject_TypeCheck(item, call->state->reply_type)) {
      PyErr_Format(PyExc_TypeError, "expected a reply, but got %s", tv_py_type_phrase(item).text);
      return -1;
    }
    if (tv_py_lay_claim(call, &((tv_py_reply *)item)->claim, "reply") < 0) {
      return -1;
    }
    job->replies[job->count++] = ((tv_py_reply *)item)->reply;
  }
  if (profiler == Py_None) {
    return 0;
  }
  if (!PyObject_TypeCheck(profiler, call->state->profiler_type)) {
    PyErr_Format(PyExc_TypeError, "expected a profiler, but got %s", tv_py_type_phrase(profiler).text);
    return -1;
  }
  if (tv_py_lay_claim(call, &((tv_py_profiler *)profiler)->claim, "profiler") < 0) {
    return -1;
  }
  job->profiler = (tv_py_profiler *)profiler;
  return 0;
}

static void give_up_claims(const advance *job) {
  for (size_t index = 0; index < job->count; index++) {
    ((tv_py_reply *)PyTuple_GetItem(job->objects, (Py_ssize_t)index))->claim.call = NULL;
  }
  if (job->profiler) {
    job->profiler->claim.call = NULL;
  }
}

static tv_status advance_replies(void *context) {
  const advance *job = context;
  return tv_generator_advance(job->generator, job->replies, job->count, job->tokens, &job->call.options,
                              job->profiler ? &job->profiler->profiler : NULL);
}

static PyObject *generator_advance(const tv_py_generator *self, PyObject *arguments) {
  advance job = {.generator = self->generator};
  PyObject *replies = NULL;
  PyObject *before = Py_None;
  PyObject *after = Py_None;
  double timeout = -1;
  PyObject *profiler = Py_None;
  if (!PyArg_ParseTuple(arguments, "O|LOOdO", &replies, &job.tokens, &before, &after, &timeout, &profiler)) {
    return NULL;
  }
  job.objects = PySequence_Tuple(replies);
  if (!job.objects) {
    return NULL;
  }
  tv_py_call_init(&job.call, self->state);
  job.call.defers_weights = true;
  tv_py_call_watch(&job.call, before, after, timeout, Py_None);
  const bool failed =
      claim_all(&job, profiler) < 0 || tv_py_call_compute(&job.call, advance_replies, &job) < 0;
  give_up_claims(&job);
  tv_py_call_end(&job.call);
  Py_DECREF(job.objects);
  return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *generator_forget(const tv_py_generator *self, PyObject *Py_UNUSED(unused)) {
  return tv_py_check(self->state, tolva_generator_forget(self->generator)) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *generator_vocabulary(const tv_py_generator *self, void *Py_UNUSED(closure)) {
  return PyLong_FromSize_t(tolva_generator_vocabulary(self->generator));
}

static PyMethodDef generator_methods[] = {
    {"start", TV_PY_METHOD(tv_py_generator_start), METH_VARARGS | METH_KEYWORDS,
     "start(prompt, /, **request)\n--\n\nA reply that has no tokens yet."},
    {"advance", TV_PY_METHOD(generator_advance), METH_VARARGS,
     "advance(replies, tokens=0, before=None, after=None, timeout=-1.0, profiler=None, /)\n--\n\n"
     "Gives each reply at most that many more tokens, or with 0 all."},
    {"forget", TV_PY_METHOD(generator_forget), METH_NOARGS,
     "forget()\n--\n\nDrops the sequences that are kept for their prefixes."},
    {0},
};

static PyGetSetDef generator_attributes[] = {
    {"vocabulary", (getter)(void (*)(void))generator_vocabulary, NULL, "How many logits there are.", NULL},
    {0},
};

PyType_Spec tv_py_generator_spec = {
    .name = "tolva._core.Generator",
    .basicsize = sizeof(tv_py_generator),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, (void *)generator_new},
                             {Py_tp_dealloc, (void *)generator_dealloc},
                             {Py_tp_methods, generator_methods},
                             {Py_tp_getset, generator_attributes},
                             {0}},
};
