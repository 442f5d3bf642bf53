// Loading, building and running. Mutations keep the file well formed: they change one field of one message,
// and mend the lengths around it. So nearly every input reaches attributes, shapes and indices.
#include <math.h>
#include <string.h>

#include "base/checksum.h"
#include "exercise.h"
#include "formats/io/wire.h"
#include "formats/onnx/onnx.h"
#include "ops/registry.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);

enum { MAX_BYTES = 1 << 16, MAX_FIELDS = 1 << 14, MAX_DEPTH = 24, MAX_TEXT = 64 };

// What a field holds. The messages come first.
typedef enum role {
  MODEL,
  OPSET,
  FUNCTION,
  GRAPH,
  NODE,
  ATTRIBUTE,
  TENSOR,
  SPARSE,
  VALUE,
  TYPE,
  TENSOR_TYPE,
  SHAPE,
  DIM,
  NAME,
  OPERATOR,
  ATTRIBUTE_NAME,
  TEXT,
  NUMBER,
  DTYPE,
  VERSION,
  ELEMENTS,
  IDLE,
} role;

// clang-format off
static const struct { role parent; int number; role child; } SCHEMA[] = {
    {MODEL, ONNX_MODEL_GRAPH, GRAPH}, {MODEL, ONNX_MODEL_OPSET_IMPORT, OPSET}, {MODEL, ONNX_MODEL_FUNCTIONS, FUNCTION},
    {OPSET, ONNX_OPSET_VERSION, VERSION},
    {FUNCTION, ONNX_FUNCTION_NODE, NODE}, {FUNCTION, ONNX_FUNCTION_INPUT, NAME}, {FUNCTION, ONNX_FUNCTION_OUTPUT, NAME},
    {GRAPH, ONNX_GRAPH_NODE, NODE}, {GRAPH, ONNX_GRAPH_INITIALIZER, TENSOR}, {GRAPH, ONNX_GRAPH_INPUT, VALUE},
    {GRAPH, ONNX_GRAPH_OUTPUT, VALUE}, {GRAPH, ONNX_GRAPH_SPARSE_INITIALIZER, SPARSE},
    {NODE, ONNX_NODE_INPUT, NAME}, {NODE, ONNX_NODE_OUTPUT, NAME}, {NODE, ONNX_NODE_OP_TYPE, OPERATOR},
    {NODE, ONNX_NODE_ATTRIBUTE, ATTRIBUTE},
    {ATTRIBUTE, ONNX_ATTRIBUTE_NAME, ATTRIBUTE_NAME}, {ATTRIBUTE, ONNX_ATTRIBUTE_F, ELEMENTS},
    {ATTRIBUTE, ONNX_ATTRIBUTE_I, NUMBER}, {ATTRIBUTE, ONNX_ATTRIBUTE_S, TEXT}, {ATTRIBUTE, ONNX_ATTRIBUTE_T, TENSOR},
    {ATTRIBUTE, ONNX_ATTRIBUTE_G, GRAPH}, {ATTRIBUTE, ONNX_ATTRIBUTE_FLOATS, ELEMENTS},
    {ATTRIBUTE, ONNX_ATTRIBUTE_INTS, NUMBER}, {ATTRIBUTE, ONNX_ATTRIBUTE_STRINGS, TEXT},
    {TENSOR, ONNX_TENSOR_DIMS, NUMBER}, {TENSOR, ONNX_TENSOR_DATA_TYPE, DTYPE}, {TENSOR, ONNX_TENSOR_RAW_DATA, ELEMENTS},
    {TENSOR, ONNX_TENSOR_FLOAT_DATA, ELEMENTS}, {TENSOR, ONNX_TENSOR_INT64_DATA, TEXT},
    {TENSOR, ONNX_TENSOR_STRING_DATA, TEXT},
    {SPARSE, ONNX_SPARSE_VALUES, TENSOR}, {SPARSE, ONNX_SPARSE_INDICES, TENSOR}, {SPARSE, ONNX_SPARSE_DIMS, NUMBER},
    {VALUE, ONNX_VALUE_NAME, NAME}, {VALUE, ONNX_VALUE_TYPE, TYPE}, {TYPE, ONNX_TYPE_TENSOR_TYPE, TENSOR_TYPE},
    {TENSOR_TYPE, ONNX_TENSOR_TYPE_ELEM_TYPE, DTYPE}, {TENSOR_TYPE, ONNX_TENSOR_TYPE_SHAPE, SHAPE},
    {SHAPE, ONNX_SHAPE_DIM, DIM}, {DIM, ONNX_DIM_DIM_VALUE, NUMBER},
};
// clang-format on

// The model is a list of these in the file's order, so a message's fields follow it.
typedef struct field {
  role role;
  int depth;
  uint64_t tag;
  uint64_t integer;
  tv_bytes bytes;
  int copies;  // How often it is written.
} field;

static field fields[MAX_FIELDS];
static int field_count;
static char spare[2 * MAX_BYTES];  // For the new contents of fields.
static size_t spare_used;
static uint64_t random_state;

static uint64_t below(uint64_t bound) {
  random_state = random_state * 6364136223846793005U + 1442695040888963407U;
  return (random_state >> 24) % bound;
}

static bool take_varint(tv_bytes *rest, uint64_t *out_value) {
  *out_value = 0;
  for (int shift = 0; rest->size > 0 && shift < 64; shift += 7) {
    const uint8_t byte = (uint8_t)*rest->data++;
    rest->size--;
    *out_value |= (uint64_t)(byte & 0x7F) << shift;
    if (byte < 0x80) {
      return true;
    }
  }
  return false;
}

static role role_of(role parent, uint64_t tag) {
  for (size_t index = 0; index < TV_COUNT_OF(SCHEMA); index++) {
    if (SCHEMA[index].parent == parent && (uint64_t)SCHEMA[index].number == tag >> 3) {
      return SCHEMA[index].child < NAME && (tag & 7) != TV_WIRE_BYTES ? IDLE : SCHEMA[index].child;
    }
  }
  return IDLE;
}

static void parse(role parent, int depth, tv_bytes rest) {  // NOLINT(misc-no-recursion)
  field next = {.depth = depth, .copies = 1};
  while (field_count < MAX_FIELDS && take_varint(&rest, &next.tag)) {
    const uint64_t type = next.tag & 7;
    if ((type == TV_WIRE_VARINT || type == TV_WIRE_BYTES) && !take_varint(&rest, &next.integer)) {
      return;
    }
    const size_t sizes[8] = {[TV_WIRE_FIXED64] = 8, [TV_WIRE_BYTES] = next.integer, [TV_WIRE_FIXED32] = 4};
    if (sizes[type] > rest.size) {
      return;
    }
    next.role = depth < MAX_DEPTH ? role_of(parent, next.tag) : IDLE;
    next.bytes = (tv_bytes){rest.data, sizes[type]};
    rest = (tv_bytes){rest.data + sizes[type], rest.size - sizes[type]};
    fields[field_count++] = next;
    if (next.role < NAME) {
      parse(next.role, depth + 1, next.bytes);
    }
  }
}

// The output grows backwards, so that a message's length is known by the time it is needed.
static char output[MAX_BYTES];
static size_t written;

static void put(const void *bytes, size_t size) {
  written += size;
  if (written <= MAX_BYTES && size > 0) {
    memmove(output + MAX_BYTES - written, bytes, size);
  }
}

static void put_varint(uint64_t value) {
  uint8_t bytes[TV_MAX_VARINT_BYTES];
  size_t size = 0;
  for (; value >= 0x80; value >>= 7) {
    bytes[size++] = (uint8_t)(value | 0x80);
  }
  bytes[size++] = (uint8_t)value;
  put(bytes, size);
}

// Writes the fields of one message, which end before `end`.
static void put_fields(int first, int end, int depth) {  // NOLINT(misc-no-recursion)
  for (int index = end - 1; index >= first; index--) {
    const field *each = &fields[index];
    for (int copy = 0; each->depth == depth && copy < each->copies; copy++) {
      const size_t before = written;
      if (each->role < NAME) {
        put_fields(index + 1, end, depth + 1);
      } else {
        put(each->bytes.data, each->bytes.size);
      }
      if ((each->tag & 7) == TV_WIRE_VARINT || (each->tag & 7) == TV_WIRE_BYTES) {
        put_varint((each->tag & 7) == TV_WIRE_VARINT ? each->integer : written - before);
      }
      put_varint(each->tag);
    }
    end = each->depth == depth ? index : end;
  }
}

static uint64_t awkward_integer(uint64_t old) {
  static const int BITS[] = {4, 6, 7, 8, 12, 15, 16, 24, 31, 32, 47, 48, 61, 62, 63, 63};
  const uint64_t power = ((uint64_t)1 << BITS[below(TV_COUNT_OF(BITS))]) + below(3) - 1;
  const uint64_t choices[] = {0, 1, below(16) - 5, old + 1, old - 1, 2 * old, -old, power, power, -power};
  return choices[below(TV_COUNT_OF(choices))];
}

static char *editable(field *chosen, size_t room) {
  char *copy = spare + spare_used;
  if (chosen->bytes.size + room > sizeof spare - spare_used) {
    return NULL;
  }
  spare_used += chosen->bytes.size + room;
  chosen->bytes.data = memcpy(copy, chosen->bytes.data, chosen->bytes.size);
  return copy;
}

static void change_element(field *chosen) {
  static const float FLOATS[] = {0,    -0.0F, 1,      -1,    0.5F,     3,         1e-30F, 1e-44F,
                                 3e9F, 1e19F, -1e19F, 3e38F, INFINITY, -INFINITY, NAN};
  const uint64_t integer = awkward_integer(below(4));
  const size_t size =
      below(2) == 0 && chosen->bytes.size >= 8 ? 8 : (size_t)tv_min(4, (int64_t)chosen->bytes.size);
  char *copy = size > 0 ? editable(chosen, 0) : NULL;
  const void *element =
      size < 8 && below(2) == 0 ? (const void *)&FLOATS[below(TV_COUNT_OF(FLOATS))] : &integer;
  if (copy) {
    memcpy(copy + size * below(chosen->bytes.size / size), element, size);
  }
}

static field *any_field(role wanted) {
  const int start = (int)below((uint64_t)field_count);
  for (int index = 0; index < field_count; index++) {
    if (fields[(start + index) % field_count].role == wanted) {
      return &fields[(start + index) % field_count];
    }
  }
  return NULL;
}

// Some attribute of an operator that the model uses: it may be one that no seed has.
static tv_bytes any_attribute_name(tv_bytes old) {
  const field *node = any_field(OPERATOR);
  const tv_op *op =
      node ? tv_registry_find(NULL, tv_phrase_format("%.*s", TV_SHOW(node->bytes)).text, TV_NEWEST_OPSET)
           : NULL;
  uint64_t count = 0;
  while (op && op->attributes && op->attributes[count].value.name) {
    count++;
  }
  return count > 0 ? tv_bytes_of(op->attributes[below(count)].value.name) : old;
}

// Changes a size or a dtype wherever it occurs, and cuts or repeats the data, so that tensors still agree.
static void change_everywhere(role what, uint64_t old, uint64_t new) {
  const uint64_t from = what == DTYPE ? tv_dtype_size((tv_dtype)old) : old;
  const uint64_t to = what == DTYPE ? tv_dtype_size((tv_dtype)new) : new;
  uint64_t numerator = 1;
  uint64_t denominator = 1;
  for (field *each = fields; each < fields + field_count; each++) {
    if (each->role == what && each->integer == old) {
      each->integer = new;
      numerator *= to;
      denominator *= from;
    } else if (each->role < NAME) {
      numerator = denominator = 1;
    } else if (each->role == ELEMENTS && denominator > 0 && numerator != denominator &&
               numerator < MAX_BYTES) {
      const size_t size = each->bytes.size;
      const size_t wanted = size * numerator / denominator;
      char *copy = editable(each, wanted);
      for (size_t index = size; copy && index < wanted; index++) {
        copy[index] = copy[index - size];
      }
      each->bytes.size = copy ? wanted : size;
    }
  }
}

static void change(field *chosen) {
  const bool has_bytes = (chosen->tag & 7) == TV_WIRE_BYTES;
  char *copy = NULL;
  if (chosen->role < NAME || below(10) == 0) {
    chosen->copies = 2 * (int)below(2);
  } else if (chosen->role == NUMBER && below(3) == 0) {
    change_everywhere(NUMBER, chosen->integer, below(2) == 0 ? below(3) : below(40));
  } else if (chosen->role == NUMBER) {
    chosen->integer = awkward_integer(chosen->integer);
  } else if (chosen->role == DTYPE && chosen->integer > 0 && chosen->integer < TV_DTYPE_COUNT) {
    change_everywhere(DTYPE, chosen->integer, 1 + below(TV_DTYPE_COUNT - 1));
  } else if (chosen->role == VERSION) {
    chosen->integer = 1 + below(TV_NEWEST_OPSET);
  } else if (chosen->role == ELEMENTS) {
    change_element(chosen);
  } else if (has_bytes && chosen->role == NAME) {
    chosen->bytes = below(6) == 0 ? tv_bytes_of("") : any_field(NAME)->bytes;
  } else if (has_bytes && chosen->role == OPERATOR) {
    chosen->bytes = tv_bytes_of(tv_registry_get(below(tv_registry_count()))->name);
  } else if (has_bytes && chosen->role == ATTRIBUTE_NAME) {
    chosen->bytes = any_attribute_name(chosen->bytes);
  } else if (has_bytes && (copy = editable(chosen, MAX_TEXT)) != NULL) {
    chosen->bytes.size = LLVMFuzzerMutate((uint8_t *)copy, chosen->bytes.size, chosen->bytes.size + MAX_TEXT);
  }
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
  static const role TARGETS[] = {NUMBER, NUMBER, NUMBER, NUMBER,         ELEMENTS, ELEMENTS, ELEMENTS,
                                 NAME,   DTYPE,  TEXT,   ATTRIBUTE_NAME, OPERATOR, VERSION};
  random_state = seed;
  field_count = 0;
  spare_used = 0;
  written = 0;
  parse(MODEL, 0, (tv_bytes){(const char *)data, size});
  if (field_count == 0) {
    return LLVMFuzzerMutate(data, size, max_size);
  }
  for (uint64_t count = below(4) == 0 ? 2 : 1; count > 0; count--) {
    field *chosen = below(8) > 0 ? any_field(TARGETS[below(TV_COUNT_OF(TARGETS))]) : NULL;
    change(chosen ? chosen : &fields[below((uint64_t)field_count)]);
  }
  put_fields(0, field_count, 0);
  if (written > max_size || written > MAX_BYTES) {
    return size;
  }
  memcpy(data, output + MAX_BYTES - written, written);
  return written;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  tv_graph *graph = fuzz_load(fuzz_copy(data, size));
  if (graph) {
    fuzz_run(graph, tv_checksum(data, size));
    tv_graph_release(graph);
  }
  return 0;
}
