// tolva for applications in C and C++: load a model, and run it. Start with this file, the first of the
// public headers. plugin.h is for adding operators and devices, and types.h has what the two share.
//
//   tolva_model *model;
//   tolva_array *input, *output = NULL;
//   tolva_model_load(NULL, "net.onnx", NULL, &model);
//   tolva_array_wrap(TOLVA_FLOAT32, &shape, pixels, sizeof pixels, &input);
//   tolva_model_run(model, &input, 1, &output, 1, NULL);
//   const float *scores = tolva_array_data(output);
//
// Errors. A function that can fail returns a tolva_error, or NULL for success. After a failure its `out_`
// argument is NULL, and there is nothing to release but the error. A function that cannot fail gives 0,
// NULL or TOLVA_KIND_NOTHING for a NULL handle or an index out of range.
//
// Ownership. What comes out of an `out_` argument is yours, until you pass it to its release function. Those
// accept NULL, and may be called in any order, since each object keeps alive what it needs. A pointer that a
// function returns is borrowed from the object that was asked. Arguments are needed only during the call,
// but for the memory of tolva_array_wrap.
//
// Threads. Any number of threads may use one object at once, except a state, a generator, and an array or
// a reply that is being written to. Callbacks run on the thread that made the call, with no lock held. They
// may call any function here, but must not release that call's arguments, and must return normally: no
// exception and no longjmp. A thread needs no large stack, since a call borrows one where it has to. A forked
// child may go on using a model, unless that runs on OpenCL. Text is UTF-8.
//
// Compatibility. A struct with a `size` field only ever grows at its end. Zero it, set `size` to its sizeof,
// and fill in what you need: zero is every field's default, and a NULL pointer to options means all defaults.
// An older tolva accepts a newer struct if the fields that it does not know are zero. In the structs that
// tolva hands out, `size` tells which fields there are. The other structs never change.
#ifndef TOLVA_H
#define TOLVA_H

#include <stdbool.h>

#include "types.h"

#ifdef __cplusplus
extern "C" {
#endif

#ifndef TOLVA_API
#define TOLVA_API __attribute__((visibility("default")))
#endif

typedef struct tolva_error tolva_error;
typedef struct tolva_allocator tolva_allocator;
typedef struct tolva_runtime tolva_runtime;
typedef struct tolva_model tolva_model;
typedef struct tolva_array tolva_array;
typedef struct tolva_state tolva_state;
typedef struct tolva_step tolva_step;
typedef struct tolva_generator tolva_generator;
typedef struct tolva_reply tolva_reply;

// ---- The library

// This header's version. tolva_version gives that of the library, in the same form.
#define TOLVA_VERSION "0.1.0"
TOLVA_API const char *tolva_version(void);

// The library prints nothing. Its messages go to this function, which any thread may call; NULL drops them.
enum { TOLVA_LOG_DEBUG = 10, TOLVA_LOG_INFO = 20, TOLVA_LOG_WARNING = 30 };
TOLVA_API void tolva_set_logger(void (*logger)(int32_t level, const char *message));

// Loads a shared library that was built against plugin.h, for good. Its operators, kernels and adapters serve
// the models that are loaded afterwards, and its delegates the runtimes that list them.
TOLVA_API tolva_error *tolva_load_plugin(const char *path);

// ---- Errors

typedef int32_t tolva_code;
enum {
  TOLVA_ERROR_MODEL = 1,    // The graph or its file is invalid.
  TOLVA_ERROR_SHAPE,        // Sizes that cannot work together.
  TOLVA_ERROR_INPUT,        // An input or an argument does not fit.
  TOLVA_ERROR_CONFIG,       // An option is wrong.
  TOLVA_ERROR_UNSUPPORTED,  // Valid, but beyond this engine.
  TOLVA_ERROR_DEVICE,       // A device is missing or failed.
  TOLVA_ERROR_RUN,          // A value met while running is wrong, such as an index out of range.
  TOLVA_ERROR_STOPPED,      // A callback or the timeout ended the run.
  TOLVA_ERROR_LIMIT,        // Out of memory, or past a stated limit.
  TOLVA_ERROR_SYSTEM,       // A file could not be read.
};

TOLVA_API tolva_code tolva_error_code(const tolva_error *error);
// Never NULL. It may quote any bytes from a model.
TOLVA_API const char *tolva_error_message(const tolva_error *error);
// The step at which a run failed or was stopped, or NULL.
TOLVA_API const tolva_step *tolva_error_step(const tolva_error *error);
TOLVA_API void tolva_error_release(tolva_error *error);

// ---- Allocators
//
// Working memory for runs. Models that share one, and run in turn, need the largest of their arenas and not
// the sum.

// A run that would take more than `limit` bytes in all, or `max_block` in one piece, fails. 0 stands for the
// memory that the process may use.
TOLVA_API tolva_error *tolva_allocator_create(size_t limit, size_t max_block,
                                              tolva_allocator **out_allocator);
TOLVA_API void tolva_allocator_release(tolva_allocator *allocator);

typedef int32_t tolva_usage;
enum {
  TOLVA_BYTES_IN_USE,
  TOLVA_BYTES_PEAK,      // The most that were ever in use at once.
  TOLVA_BYTES_RESERVED,  // In use, or kept for the next run.
  TOLVA_BYTES_LIMIT,
  TOLVA_BYTES_MAX_BLOCK,
};
TOLVA_API size_t tolva_allocator_bytes(tolva_allocator *allocator, tolva_usage which);
// Gives the bytes that are not in use back to the system.
TOLVA_API void tolva_allocator_trim(tolva_allocator *allocator);

// ---- Runtimes
//
// A runtime is the context that models run in: devices, threads and memory. It is what Python calls a
// Context, a name that plugin.h has for something else. Models that share a runtime share its threads.

typedef struct tolva_device {
  size_t size;
  // "cpu", "opencl", "gpu" (an OpenCL device that has to be a GPU), or the name of a plugin's delegate.
  const char *name;
  int32_t index;         // Among the OpenCL devices, where GPUs come first.
  bool fp16;             // Use float16 wherever that is safe and faster.
  bool tune;             // OpenCL: time the tilings of the matrix product once, and remember the fastest.
  const char *provider;  // The CPU: admits the plugins' kernels that name this provider.
} tolva_device;

typedef int32_t tolva_affinity;
enum { TOLVA_ANY_CORES, TOLVA_BIG_CORES, TOLVA_LITTLE_CORES };

typedef struct tolva_runtime_options {
  size_t size;
  // Each node goes to the first device that supports it. The CPU ends the list, whether it is listed or not.
  const tolva_device *devices;
  size_t device_count;
  bool strict;      // A missing device, or tensor arithmetic that falls to a later one, is an error.
  bool parallel;    // Also run independent branches side by side.
  int32_t threads;  // Counting the caller. By default, what the affinity mask and the cgroup's quota allow.
  tolva_affinity affinity;
  const int32_t *cores;  // The only cores to run on, in place of `affinity`.
  size_t core_count;
  tolva_allocator *allocator;  // By default each model has its own.
} tolva_runtime_options;

TOLVA_API tolva_error *tolva_runtime_create(const tolva_runtime_options *options,
                                            tolva_runtime **out_runtime);
TOLVA_API void tolva_runtime_release(tolva_runtime *runtime);
TOLVA_API int32_t tolva_runtime_threads(const tolva_runtime *runtime);
// Why the device at that place of the options' list is missing, so that later ones do its work; or NULL.
TOLVA_API const char *tolva_runtime_missing(const tolva_runtime *runtime, size_t device);

// ---- Arrays
//
// An array is a value that goes into a run or comes out of it. Nearly always that is a tensor, dense and
// row-major. ONNX's other values are arrays too, and are read item by item.

typedef int32_t tolva_kind;
enum {
  TOLVA_KIND_TENSOR,
  TOLVA_KIND_SEQUENCE,  // Its items are tensors of one dtype, or maps.
  TOLVA_KIND_MAP,       // Its two items are a vector of keys and a vector of values.
  TOLVA_KIND_NOTHING,   // An empty optional. A full one is simply its content.
};

// A tensor of numbers or bools in your memory, which is not copied and must outlive the array. It is aligned
// to the dtype, and `bytes` is how much of it there is. It may be refilled between runs.
TOLVA_API tolva_error *tolva_array_wrap(tolva_dtype dtype, const tolva_shape *shape, void *data, size_t bytes,
                                        tolva_array **out_array);
// These three copy what they are given. Without `lengths`, each string ends at its NUL.
TOLVA_API tolva_error *tolva_array_of_strings(const tolva_shape *shape, const char *const *strings,
                                              const size_t *lengths, size_t count, tolva_array **out_array);
TOLVA_API tolva_error *tolva_array_of_items(tolva_array *const *items, size_t count,
                                            tolva_array **out_sequence);
TOLVA_API tolva_error *tolva_array_of_pairs(const tolva_array *keys, const tolva_array *values,
                                            tolva_array **out_map);
TOLVA_API void tolva_array_release(tolva_array *array);

TOLVA_API tolva_kind tolva_array_kind(const tolva_array *array);
// Of a tensor, of a sequence's tensors, or of a map's values.
TOLVA_API tolva_dtype tolva_array_dtype(const tolva_array *array);
// Of a tensor. Anything else has an unknown rank.
TOLVA_API tolva_shape tolva_array_shape(const tolva_array *array);
// A tensor's elements, or the items of a sequence or a map.
TOLVA_API size_t tolva_array_count(const tolva_array *array);
// The elements of a tensor of numbers or bools. NULL for anything else.
TOLVA_API void *tolva_array_data(const tolva_array *array);
// An element of a tensor of TOLVA_TEXT, with a NUL after it. `out_length` may be NULL.
TOLVA_API const char *tolva_array_string(const tolva_array *array, size_t index, size_t *out_length);
// A copy of an item of a sequence or a map.
TOLVA_API tolva_error *tolva_array_item(const tolva_array *array, size_t index, tolva_array **out_item);

// ---- Models
//
// A model never changes. Once it is loaded it needs neither its files nor its bytes, unless it has `mmap`.

// Declares an input's shape, in place of the file's. A size of TOLVA_UNKNOWN is dynamic: each run decides it.
typedef struct tolva_input_shape {
  size_t size;
  const char *name;  // With NULL, the first shape of a list is for the first input, and so on.
  tolva_shape shape;
  const char *symbols[TOLVA_MAX_RANK];  // Optional names for dynamic sizes. Equal names mean equal sizes.
} tolva_input_shape;

// `nodes` is a node's name, a glob such as "encoder/*", or "type:Conv". The most specific rule wins.
typedef struct tolva_precision_rule {
  const char *nodes;
  const char *precision;
} tolva_precision_rule;

typedef struct tolva_model_options {
  size_t size;
  const tolva_input_shape *shapes;
  size_t shape_count;
  // Any tensors of the graph, in place of its outputs. The model then has only what these need.
  const char *const *outputs;
  size_t output_count;

  // "float32", "float16", "bfloat16" or "int8", for the nodes that no rule names. Any of these options
  // replaces the precisions that a .tolva file was saved with.
  const char *precision;
  const tolva_precision_rule *rules;
  size_t rule_count;
  const char *config_path;  // A file whose [execution_plan] has more rules. Those above win a tie.
  const char *config_text;  // The same, from memory.
  size_t config_length;     // Of that text; 0 if it ends at its NUL.

  // Stores large weights as "float16", "bfloat16", "int8" or "int4". "int4:64" sets the block size.
  const char *weights;
  bool unoptimized;  // One step for each node.
  bool no_winograd;  // Keep convolutions direct.
  bool mmap;  // The files stay mapped, so that processes share their pages. Nobody may write into them.

  // Is told what the config has that tolva ignores. By default that goes to the logger.
  void (*warn)(void *user, const char *message);
  void *user;

  // As `weights`, for some nodes. The `precision` of such a rule may also be "float32", which leaves them.
  const tolva_precision_rule *weights_rules;
  size_t weights_rule_count;
} tolva_model_options;

// These read an ONNX or a .tolva file, and compile it. With a NULL runtime, the model has a default one to
// itself.
TOLVA_API tolva_error *tolva_model_load(tolva_runtime *runtime, const char *path,
                                        const tolva_model_options *options, tolva_model **out_model);
TOLVA_API tolva_error *tolva_model_load_bytes(tolva_runtime *runtime, const void *bytes, size_t size,
                                              const tolva_model_options *options, tolva_model **out_model);
// A second model, in which these inputs have other shapes. The two share their weights, so release the first
// if you are done with it. Sizes that are dynamic already need no resizing.
TOLVA_API tolva_error *tolva_model_resize(const tolva_model *model, const tolva_input_shape *shapes,
                                          size_t shape_count, tolva_model **out_model);
// Another reference to the same model, which needs a release of its own.
TOLVA_API tolva_model *tolva_model_retain(tolva_model *model);
TOLVA_API void tolva_model_release(tolva_model *model);

// An input or an output, as far as it is known before a run.
typedef struct tolva_port {
  size_t size;
  const char *name;
  size_t index;  // Its position.
  tolva_kind kind;
  tolva_dtype dtype;
  tolva_dtype key_dtype;  // Of a map, or of a sequence of maps; otherwise 0.
  bool optional;
  tolva_shape shape;
  const char *symbols[TOLVA_MAX_RANK];  // What a dynamic size is, such as "batch" or "past + 1"; or NULL.
} tolva_port;

// The inputs are those that a run needs. An input that has a default is not among them, but can be fed by
// its name.
TOLVA_API size_t tolva_model_input_count(const tolva_model *model);
TOLVA_API size_t tolva_model_output_count(const tolva_model *model);
TOLVA_API const tolva_port *tolva_model_input(const tolva_model *model, size_t index);
TOLVA_API const tolva_port *tolva_model_output(const tolva_model *model, size_t index);
TOLVA_API const tolva_port *tolva_model_input_named(const tolva_model *model, const char *name);
TOLVA_API const tolva_port *tolva_model_output_named(const tolva_model *model, const char *name);
// The value of one of the file's own key-value pairs, or NULL.
TOLVA_API const char *tolva_model_metadata(const tolva_model *model, const char *key);

// ---- Plans

// One kernel's work.
struct tolva_step {
  size_t size;
  size_t index;
  const char *name;
  const char *type;          // The operator.
  const char *const *nodes;  // Those of the source graph that it covers: several, if they were fused.
  size_t node_count;
  const char *device;
  const char *kernel;
  const char *reason;  // Why it is not on an earlier device, or in the precision asked for; or "".
  tolva_dtype dtype;   // A step in the precision int8 shows that, though its operands are float32.
  double flops;        // 0 until shapes are known, and so are the bytes read and written.
  double bytes;
  size_t input_count;
  size_t output_count;
  const struct tolva_operands *operands;  // In a hook, for tolva_step_input and tolva_step_output.
};

typedef struct tolva_plan {
  size_t size;
  const tolva_step *const *steps;
  size_t step_count;
  size_t arena_bytes;     // The working memory of one run; 0 until shapes are known.
  size_t live_bytes;      // The most of that which holds tensors at one time.
  size_t weight_bytes;    // The weights, as the kernels keep them.
  size_t original_bytes;  // Those that are kept as the file had them, since no kernel's form gives them back.
} tolva_plan;

// How the model runs, for the shapes that it ran last, or for its fixed ones.
TOLVA_API tolva_error *tolva_model_plan(const tolva_model *model, tolva_plan **out_plan);
TOLVA_API void tolva_plan_release(tolva_plan *plan);

// ---- Runs

// The step is valid during the call. Returning false ends the run with TOLVA_ERROR_STOPPED.
typedef bool (*tolva_hook)(void *user, const tolva_step *step);

// In a hook, these give a copy of an operand, which is of TOLVA_KIND_NOTHING if it is absent. A step may
// overwrite its inputs, so those can be read only in `before`. There, an output has its shape but no data,
// and is nothing if data decides its shape.
TOLVA_API tolva_error *tolva_step_input(const tolva_step *step, size_t index, tolva_array **out_array);
TOLVA_API tolva_error *tolva_step_output(const tolva_step *step, size_t index, tolva_array **out_array);

typedef struct tolva_run_options {
  size_t size;
  // A name for each input, which may then come in any order.
  const char *const *input_names;
  // A name for each output: any tensors of the graph. Only what they need is computed, and has to be fed. The
  // first run with a new list compiles the model for it, and the last few such compilations are kept.
  const char *const *output_names;

  tolva_hook before;  // These are called around each step.
  tolva_hook after;
  // Called about 25 times a second, also in the middle of a long step. Returning false cancels the run, so
  // this is where to look at a flag that another thread or a signal handler sets.
  bool (*keep_going)(void *user);
  void *user;
  double timeout;  // In seconds. 0 means none, and a negative one has passed already.
} tolva_run_options;

// Without names, inputs and outputs go by position. The inputs are only read, and must have the model's
// dtypes. An optional one may be NULL, or be left off the end.
//
// Set each entry of `outputs` before the call. One that is NULL gets a new array, which you release. One that
// is an array is written into, and must have the output's dtype and shape. After a failure the entries are as
// they were, though such arrays may have been written into.
TOLVA_API tolva_error *tolva_model_run(tolva_model *model, tolva_array *const *inputs, size_t input_count,
                                       tolva_array **outputs, size_t output_count,
                                       const tolva_run_options *options);

// ---- States
//
// A state carries outputs to inputs from one run to the next, inside the engine: a cache of keys and values,
// or the hidden state of a recurrent network. It holds only those values, and does not keep its model alive.
// Any number of states may share a model. A call that meets a state in the middle of a run fails.

typedef struct tolva_carry {
  const char *output;
  const char *input;
} tolva_carry;

typedef struct tolva_state_options {
  size_t size;
  // By default, each output named present* is carried to the input named past* that matches it:
  // `present.0.key` to `past_key_values.0.key`, `present_0` to `past_0`, and their like.
  const tolva_carry *carries;
  size_t carry_count;
} tolva_state_options;

TOLVA_API tolva_error *tolva_state_create(const tolva_model *model, const tolva_state_options *options,
                                          tolva_state **out_state);
// A state that goes on from here independently, as a beam of a search does.
TOLVA_API tolva_error *tolva_state_copy(const tolva_state *state, tolva_state **out_state);
TOLVA_API void tolva_state_release(tolva_state *state);

// As tolva_model_run, on the model that the state was made for, or on a resized one. Positions count only the
// inputs and the outputs that are not carried; by name, carried ones can be given and asked for too. A
// carried input starts as zeros, of length 0 where it grows. After a failure the state is as it was.
TOLVA_API tolva_error *tolva_state_run(tolva_state *state, tolva_model *model, tolva_array *const *inputs,
                                       size_t input_count, tolva_array **outputs, size_t output_count,
                                       const tolva_run_options *options);

TOLVA_API size_t tolva_state_carry_count(const tolva_state *state);
TOLVA_API const tolva_carry *tolva_state_carry(const tolva_state *state, size_t index);
// A copy of a carried value, by the name of its input or of its output.
TOLVA_API tolva_error *tolva_state_get(const tolva_state *state, const char *name, tolva_array **out_array);
// Replaces a carried value by a copy of the array, which must be one that the model's input would take. A
// later truncation does not undo this: it cuts the new value, keeps it, or fails.
TOLVA_API tolva_error *tolva_state_set(tolva_state *state, const tolva_model *model, const char *name,
                                       const tolva_array *array);
// How many positions its longest cache has, or 0 if nothing grows. During a run it is the length before it.
TOLVA_API int64_t tolva_state_length(const tolva_state *state);
// Goes back to the state at that length, by keeping the first `length` positions of each cache. It is an
// error if that would not undo the later runs.
TOLVA_API tolva_error *tolva_state_truncate(tolva_state *state, int64_t length);
// Forgets all runs.
TOLVA_API tolva_error *tolva_state_reset(tolva_state *state);

// ---- Generating text
//
// A generator runs a language model token by token, and sees to its masks, positions and caches. A reply
// starts from a request, and grows when the generator advances it. Tokens are ids: tolva has no tokenizer.
//
// Any thread may create or release a reply at any time. A call that would advance a generator, or make it
// forget, fails while another one is under way.

typedef struct tolva_generator_options {
  size_t size;
  tolva_model *first;  // Reads a sequence's first tokens, if the export has a model of its own for that.
  // Keeps keys and values as "float32", "float16", "bfloat16" or "int8". By default that is float16
  // beside weights of 8 or 4 bits, and otherwise the model's own type.
  const char *cache;
  int64_t chunk;           // The most tokens of a prompt in one run.
  int64_t context_length;  // The most tokens of a prompt and its reply together; by default, any.
  int64_t max_sequences;   // The most in one run, where each beam is one. By default 16.
} tolva_generator_options;

// The model is a decoder, which takes tokens and a past, and gives logits.
TOLVA_API tolva_error *tolva_generator_create(tolva_model *model, const tolva_generator_options *options,
                                              tolva_generator **out_generator);
TOLVA_API void tolva_generator_release(tolva_generator *generator);
// How many logits the model gives. Every token is below this.
TOLVA_API size_t tolva_generator_vocabulary(const tolva_generator *generator);
// A generator keeps the caches of its last few replies, so that a prompt which starts as one of them did
// reads only the rest. This frees them.
TOLVA_API tolva_error *tolva_generator_forget(tolva_generator *generator);

typedef struct tolva_tokens {
  const int32_t *ids;
  size_t count;
} tolva_tokens;

typedef int32_t tolva_verdict;
enum {
  TOLVA_GO_ON,
  TOLVA_STOP,    // The sequence ends with this token.
  TOLVA_CANCEL,  // The call ends with TOLVA_ERROR_STOPPED, and the token is not taken.
};

// The logits pass through `repetition_penalty`, the suppressed tokens, `on_logits`, `temperature`, `top_k`,
// `top_p` and `min_p`, in that order.
typedef struct tolva_request {
  size_t size;
  tolva_tokens prompt;
  // Further inputs that stay the same in each run, such as an encoder's results. They have a batch of one.
  const char *const *input_names;
  tolva_array *const *inputs;
  size_t input_count;

  int64_t max_tokens;           // The most new ones. A reply also ends when the context is full.
  tolva_tokens end_tokens;      // Each ends a reply, as its last token.
  tolva_tokens suppress;        // These are never chosen,
  tolva_tokens suppress_first;  // and these not as the first.
  double repetition_penalty;    // Above 1, the tokens of the prompt and the reply so far become less likely.

  double temperature;  // With 0 the likeliest token is chosen, or the lowest among equals.
  int64_t top_k;       // Draws only from that many of the likeliest tokens, and any that equal the last.
  double top_p;        // Draws only from the fewest tokens that together are that likely.
  double min_p;        // Draws only from tokens that have at least this share of the likeliest one's chance.
  bool has_seed;       // Without one, each reply draws differently.
  uint64_t seed;

  int64_t beams;  // More than one makes a beam search, which needs a temperature of 0.
  // A finished beam's log-probability is divided by its length to this power, or without one to the first.
  bool has_length_penalty;
  double length_penalty;

  bool logprobs;         // Keeps each new token's log-probability,
  int64_t alternatives;  // and those of that many of the likeliest tokens in its place.

  // Sees the prompt with the new tokens, and may change the logits of the next. In a beam search those are
  // log-probabilities. Returning false ends the call with TOLVA_ERROR_STOPPED.
  bool (*on_logits)(void *user, tolva_tokens tokens, float *logits, size_t vocabulary);
  // Sees the new tokens, each time that one is about to join them or a beam. It is not asked about end
  // tokens.
  tolva_verdict (*should_stop)(void *user, tolva_tokens tokens);
  void *user;  // It has to stay valid while the reply advances.
} tolva_request;

// Checks the request, and computes nothing. A prompt that leaves no room in the context is TOLVA_ERROR_LIMIT.
TOLVA_API tolva_error *tolva_reply_create(tolva_generator *generator, const tolva_request *request,
                                          tolva_reply **out_reply);
TOLVA_API void tolva_reply_release(tolva_reply *reply);

// Gives each of these replies `tokens` more tokens, or fewer if it finishes. With 0, each goes on to its end.
// They share the model's runs, and those that find no room wait until others leave. The options' hooks see
// every run, and their timeout is for the whole call. After a failure, each reply has the tokens that it had
// got by then, and can be advanced again.
TOLVA_API tolva_error *tolva_generator_advance(tolva_generator *generator, tolva_reply *const *replies,
                                               size_t reply_count, int64_t tokens,
                                               const tolva_run_options *options);

typedef int32_t tolva_finish;
enum {
  TOLVA_UNFINISHED,
  TOLVA_FINISH_STOP,    // An end token came, or `should_stop` said so.
  TOLVA_FINISH_LENGTH,  // It reached `max_tokens`, or the end of the context.
};
TOLVA_API tolva_finish tolva_reply_finish(const tolva_reply *reply);
// The new tokens, until the reply advances again. A beam search has none before it finishes.
TOLVA_API tolva_tokens tolva_reply_tokens(const tolva_reply *reply);
// How many tokens of the prompt did not have to be read, since the generator had read them before.
TOLVA_API size_t tolva_reply_reused(const tolva_reply *reply);

// A natural logarithm of a probability as the model gives it, before any option or hook has changed that.
typedef struct tolva_logprob {
  int32_t token;
  float logprob;
} tolva_logprob;

// The entry of the new token at that index, followed by its alternatives from the likeliest down; or NULL if
// the request did not ask. They too are valid until the reply advances again.
TOLVA_API const tolva_logprob *tolva_reply_logprobs(const tolva_reply *reply, size_t index);

#ifdef __cplusplus
}
#endif

#endif
