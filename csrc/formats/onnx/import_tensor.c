// TensorProtos. Apart from strings, each becomes a recipe that reads and decodes a range of a file.
#include <inttypes.h>
#include <string.h>

#include "base/checked.h"
#include "formats/onnx/import.h"
#include "tensor/encoded_constant.h"

typedef struct stored_tensor {
  tv_file *file;   // Until it is detached,
  tv_blob *bytes;  // and afterwards.
  size_t offset;
  size_t size;
  bool raw;  // Whether the range is the elements themselves, or else the whole TensorProto.
  tv_encoding encoding;
} stored_tensor;

// How a dtype is stored outside raw_data: each number in the field gives `width` bytes of the raw form.
typedef struct typed_field {
  int number;
  tv_wire_type type;
  size_t width;
} typed_field;

static typed_field typed_field_of(tv_dtype dtype) {
  switch (dtype) {
    case TV_FLOAT32:
    case TV_COMPLEX64:
      return (typed_field){ONNX_TENSOR_FLOAT_DATA, TV_WIRE_FIXED32, sizeof(float)};
    case TV_FLOAT64:
    case TV_COMPLEX128:
      return (typed_field){ONNX_TENSOR_DOUBLE_DATA, TV_WIRE_FIXED64, sizeof(double)};
    case TV_INT64:
      return (typed_field){ONNX_TENSOR_INT64_DATA, TV_WIRE_VARINT, sizeof(int64_t)};
    case TV_UINT32:
    case TV_UINT64:
      return (typed_field){ONNX_TENSOR_UINT64_DATA, TV_WIRE_VARINT, tv_dtype_size(dtype)};
    default:
      return (typed_field){ONNX_TENSOR_INT32_DATA, TV_WIRE_VARINT, tv_dtype_size(dtype)};
  }
}

// Typed fields pack two or four elements into a number, but give a 6-bit one a number to itself.
static int typed_bits(tv_dtype dtype) {
  return tv_onnx_bits(dtype) == 6 ? 8 : tv_onnx_bits(dtype);
}

// Gives each element of a stream with `bits` for each, the lowest first, a byte in its canonical form.
static void unpack(const uint8_t *stream, int bits, const tv_tensor *target) {
  uint8_t *elements = target->data;
  unsigned mask = (1U << tv_onnx_bits(target->dtype)) - 1;
  bool boolean = target->dtype == TV_BOOL;
  unsigned pending = 0;
  int pending_bits = 0;
  for (int64_t index = 0, count = tv_tensor_count(target); index < count; index++) {
    if (pending_bits < bits) {
      pending |= (unsigned)*stream++ << pending_bits;
      pending_bits += 8;
    }
    elements[index] = (uint8_t)(boolean ? (pending & mask) != 0 : pending & mask);
    pending >>= bits;
    pending_bits -= bits;
  }
}

// Takes over the bytes.
static tv_status finish(tv_blob *bytes, int bits, tv_tensor *tensor) {
  if (tensor->dtype != TV_BOOL && tv_onnx_bits(tensor->dtype) >= 8) {
    tensor->storage = bytes;
    tensor->data = bytes->data;
    return TV_OK;
  }
  tv_status status = tv_tensor_allocate(tensor, NULL);
  if (!status) {
    unpack((const uint8_t *)bytes->data, bits, tensor);
  }
  tv_blob_release(bytes);
  return status;
}

static tv_status fail_typed_count(const tv_tensor *description, size_t wanted, size_t found) {
  return tv_fail(TV_MODEL_ERROR, "a tensor of %s needs %zu stored values, but has %zu",
                 tv_tensor_phrase(description).text, wanted, found);
}

static tv_status decode_typed(tv_bytes bytes, tv_tensor *tensor) {
  tv_message message;
  TV_TRY(tv_message_parse(bytes, "a tensor", &message));
  typed_field field = typed_field_of(tensor->dtype);
  size_t wanted = tv_onnx_bytes(tensor, typed_bits(tensor->dtype)) / field.width;
  tv_blob *stream = NULL;
  TV_TRY(tv_blob_allocate(wanted * field.width, &stream));
  size_t found = 0;
  tv_numbers numbers = tv_message_numbers(&message, field.number, field.type);
  for (; tv_numbers_next(&numbers); found++) {
    uint64_t value = tensor->dtype == TV_BOOL ? numbers.value != 0 : numbers.value;
    if (found < wanted) {
      memcpy((char *)stream->data + found * field.width, &value, field.width);
    }
  }
  if (found != wanted || numbers.damaged) {
    tv_blob_release(stream);
    return numbers.damaged ? tv_fail(TV_MODEL_ERROR, "a tensor's stored values are damaged")
                           : fail_typed_count(tensor, wanted, found);
  }
  return finish(stream, typed_bits(tensor->dtype), tensor);
}

static tv_status load_stored(void *context, const tv_tensor *description, tv_tensor *out_tensor) {
  const stored_tensor *stored = context;
  *out_tensor = *description;
  size_t alignment = stored->raw ? tv_dtype_size(description->dtype) : 1;
  tv_blob *bytes = tv_blob_retain(stored->bytes);
  TV_TRY(bytes ? TV_OK : tv_file_read(stored->file, stored->offset, stored->size, alignment, &bytes));
  if (stored->raw) {
    return finish(bytes, tv_onnx_bits(description->dtype), out_tensor);
  }
  tv_status status = decode_typed((tv_bytes){bytes->data, stored->size}, out_tensor);
  tv_blob_release(bytes);
  return status;
}

static tv_status detach_stored(void *context) {
  stored_tensor *stored = context;
  if (!stored->bytes) {
    TV_TRY(tv_file_read(stored->file, stored->offset, stored->size, TV_ALIGNMENT, &stored->bytes));
    tv_file_release(stored->file);
    stored->file = NULL;
  }
  return TV_OK;
}

static void release_stored(void *context) {
  stored_tensor *stored = context;
  tv_blob_release_pages(stored->bytes);
  tv_file_release(stored->file);
  tv_free(stored);
}

static tv_status parse_size(tv_bytes key, tv_bytes digits, size_t *out_size) {
  int64_t size = 0;
  bool valid = digits.size > 0;
  for (size_t index = 0; valid && index < digits.size; index++) {
    int digit = digits.data[index] - '0';
    valid = digit >= 0 && digit <= 9 && tv_checked_multiply(size, 10, &size) &&
            tv_checked_add(size, digit, &size);
  }
  *out_size = (size_t)size;
  return valid ? TV_OK
               : tv_fail(TV_MODEL_ERROR, "the %.*s of its external data, '%.*s', is not a number of bytes",
                         TV_SHOW(key), TV_SHOW(digits));
}

// A .tolva file refers to no other: offsets count from the start of its own weights.
static tv_status locate_in_container(const tv_importer *importer, stored_tensor *stored) {
  size_t available = importer->container->packed_offset - importer->container->weights_offset;
  if (stored->offset > available || stored->size > available - stored->offset) {
    return tv_fail(TV_MODEL_ERROR, "its data lies outside the file's weights");
  }
  stored->file = importer->file;
  stored->offset += importer->container->weights_offset;
  return TV_OK;
}

// `stored` comes with the size that the tensor needs, which holds unless the file gives another.
static tv_status locate_external(tv_importer *importer, const tv_message *tensor,
                                 const tv_tensor *description, stored_tensor *stored) {
  tv_bytes location = {0};
  for (tv_cursor entry = tv_message_each(tensor, ONNX_TENSOR_EXTERNAL_DATA); tv_cursor_next(&entry);) {
    tv_bytes key;
    tv_bytes value;
    TV_TRY(tv_import_entry(entry.field.bytes, &key, &value));
    if (tv_bytes_are(key, "location")) {
      location = value;
    } else if (tv_bytes_are(key, "offset")) {
      TV_TRY(parse_size(key, value, &stored->offset));
    } else if (tv_bytes_are(key, "length")) {
      TV_TRY(parse_size(key, value, &stored->size));
    } else if (importer->container && tv_bytes_are(key, "encoding")) {
      TV_TRY(
          tv_encoding_parse(tv_phrase_format("%.*s", TV_SHOW(value)).text, description, &stored->encoding));
    }
  }
  if (importer->container) {
    return locate_in_container(importer, stored);
  }
  TV_TRY(tv_external_files_open(&importer->external, location, &stored->file));
  size_t available = tv_file_size(stored->file);
  if (stored->offset > available || stored->size > available - stored->offset) {
    return tv_fail(TV_MODEL_ERROR,
                   "its %zu bytes at offset %zu run past the end of the external data '%.*s', which has %zu; "
                   "that file may be cut short or a Git LFS pointer",
                   stored->size, stored->offset, TV_SHOW(location), available);
  }
  return TV_OK;
}

static stored_tensor within_model(const tv_importer *importer, tv_bytes bytes, bool raw) {
  size_t offset = bytes.size > 0 ? (size_t)(bytes.data - importer->bytes.data) : 0;
  return (stored_tensor){.file = importer->file, .offset = offset, .size = bytes.size, .raw = raw};
}

static tv_status locate(tv_importer *importer, const tv_message *tensor, const tv_tensor *description,
                        stored_tensor *out_stored) {
  size_t needed = tv_onnx_bytes(description, tv_onnx_bits(description->dtype));
  typed_field field = typed_field_of(description->dtype);
  tv_bytes raw = tv_message_bytes(tensor, ONNX_TENSOR_RAW_DATA);
  tv_bytes packed = tv_message_bytes(tensor, field.number);
  if (tv_message_int(tensor, ONNX_TENSOR_DATA_LOCATION) == ONNX_LOCATION_EXTERNAL) {
    *out_stored = (stored_tensor){.size = needed, .raw = true};
    TV_TRY(locate_external(importer, tensor, description, out_stored));
    if (out_stored->encoding.dtype != TV_UNDEFINED) {
      tv_tensor encoded;
      TV_TRY(tv_encoding_describe(out_stored->encoding, description, &encoded));
      needed = tv_tensor_bytes(&encoded);
    }
  } else if (raw.size > 0 || !tv_message_has(tensor, field.number)) {
    *out_stored = within_model(importer, raw, true);
  } else if (field.type != TV_WIRE_VARINT && tv_message_count(tensor, field.number) == 1 && packed.size > 0) {
    // One packed run of floats is the raw form already.
    *out_stored = within_model(importer, packed, true);
  } else {
    // Counting would touch every page, so only refuse what cannot be there: a number takes a byte at least.
    size_t wanted = tv_onnx_bytes(description, typed_bits(description->dtype)) / field.width;
    *out_stored = within_model(importer, tensor->bytes, false);
    if (wanted > tensor->bytes.size) {
      return tv_fail(TV_MODEL_ERROR, "a tensor of %s needs %zu stored values, but has only %zu bytes",
                     tv_tensor_phrase(description).text, wanted, tensor->bytes.size);
    }
  }
  if (out_stored->raw && out_stored->size != needed) {
    return tv_fail(TV_MODEL_ERROR, "a tensor of %s needs %zu bytes of data, but has %zu",
                   tv_tensor_phrase(description).text, needed, out_stored->size);
  }
  return TV_OK;
}

tv_status tv_import_strings(const tv_message *owner, int field, tv_region *region,
                            const tv_string *const **out_strings, int64_t *out_count) {
  const tv_string **strings = TV_REGION_NEW(region, const tv_string *, tv_message_count(owner, field));
  if (!strings) {
    return tv_out_of_memory();
  }
  *out_strings = strings;
  *out_count = 0;
  for (tv_cursor entry = tv_message_each(owner, field); tv_cursor_next(&entry); ++*out_count) {
    tv_bytes text = entry.field.bytes;
    strings[entry.index] = tv_string_create(region, text.size > 0 ? text.data : "", text.size);
    if (!strings[entry.index]) {
      return tv_out_of_memory();
    }
  }
  return TV_OK;
}

static tv_status import_string_tensor(const tv_message *message, tv_tensor *tensor,
                                      tv_constant **out_constant) {
  tv_region region = {0};
  const tv_string *const *strings = NULL;
  int64_t count = 0;
  tv_status status = tv_import_strings(message, ONNX_TENSOR_STRING_DATA, &region, &strings, &count);
  if (!status) {
    tensor->data = (void *)strings;
    status = count == tv_tensor_count(tensor)
                 ? tv_constant_create(tensor, 0, out_constant)
                 : fail_typed_count(tensor, (size_t)tv_tensor_count(tensor), (size_t)count);
  }
  tv_region_free(&region);
  return status;
}

tv_status tv_import_description(const tv_message *owner, int dims_field, int64_t dtype,
                                tv_tensor *out_description) {
  tv_dtype checked = TV_UNDEFINED;
  TV_TRY(tv_import_dtype(dtype, &checked));
  if (checked == TV_UNDEFINED) {
    return tv_fail(TV_MODEL_ERROR, "it has no element type");
  }
  int64_t dims[TV_MAX_RANK];
  int64_t rank = 0;
  TV_TRY(tv_numbers_read(tv_message_numbers(owner, dims_field, TV_WIRE_VARINT), dims, TV_MAX_RANK, &rank));
  if (rank > TV_MAX_RANK) {
    return tv_fail(TV_LIMIT_ERROR, "its rank, %" PRId64 ", is past the limit of %d", rank, TV_MAX_RANK);
  }
  return tv_status_recode(tv_tensor_init(out_description, checked, (int)rank, dims), TV_SHAPE_ERROR,
                          TV_MODEL_ERROR);
}

// The packed weights of a .tolva file are found by identity, so there it is the same in every process.
static uint64_t next_identity(tv_importer *importer) {
  importer->constant_count++;
  return importer->container
             ? tv_hash(importer->container->model_checksum, &importer->constant_count, sizeof(uint64_t))
             : 0;
}

// Tensors that lie in one place are one constant, as those of a function are in all its calls.
typedef struct known_tensor {
  uint64_t place[4 + TV_MAX_RANK];
  uint64_t identity;
} known_tensor;

static tv_status create_stored(tv_importer *importer, const tv_tensor *description, tv_recipe recipe,
                               tv_constant **out_constant) {
  const stored_tensor *stored = recipe.context;
  known_tensor tensor = {
      {(uintptr_t)stored->file, stored->offset, description->dtype, (uint64_t)description->rank}, 0};
  memcpy(tensor.place + 4, description->dims, (size_t)description->rank * sizeof *description->dims);
  const known_tensor *earlier = tv_map_get(&importer->identities, tensor.place, sizeof tensor.place);
  TV_TRY(tv_constant_create_lazy(description, recipe, earlier ? earlier->identity : next_identity(importer),
                                 out_constant));
  if (earlier) {
    return TV_OK;
  }
  tensor.identity = (*out_constant)->identity;
  known_tensor *noted = tv_region_copy(&importer->scratch, &tensor, 1, sizeof tensor);
  tv_status status = noted ? tv_map_put(&importer->identities, noted->place, sizeof noted->place, noted)
                           : tv_out_of_memory();
  if (status) {
    tv_constant_release(*out_constant);
    *out_constant = NULL;
  }
  return status;
}

static tv_status make_recipe(const stored_tensor *located, tv_recipe *out_recipe) {
  stored_tensor *stored = tv_allocate(1, sizeof *stored);
  if (!stored) {
    return tv_out_of_memory();
  }
  *stored = *located;
  tv_file_retain(stored->file);
  *out_recipe = (tv_recipe){.load = load_stored,
                            .release = release_stored,
                            .context = stored,
                            .detach = tv_file_is_mapped(stored->file) ? NULL : detach_stored,
                            .detached_bytes = stored->size};
  return TV_OK;
}

static tv_status import_stored(tv_importer *importer, const stored_tensor *located,
                               const tv_tensor *description, tv_constant **out_constant) {
  tv_recipe recipe = {0};
  TV_TRY(make_recipe(located, &recipe));
  return create_stored(importer, description, recipe, out_constant);
}

tv_status tv_import_raw_tensor(tv_file *file, size_t offset, const tv_tensor *description,
                               tv_constant **out_constant) {
  const size_t size = tv_onnx_bytes(description, tv_onnx_bits(description->dtype));
  if (description->dtype == TV_STRING || offset > tv_file_size(file) || size > tv_file_size(file) - offset) {
    return tv_fail(TV_MODEL_ERROR, "a file of %zu bytes has no tensor of %s at offset %zu",
                   tv_file_size(file), tv_tensor_phrase(description).text, offset);
  }
  tv_recipe recipe = {0};
  TV_TRY(make_recipe(&(stored_tensor){.file = file, .offset = offset, .size = size, .raw = true}, &recipe));
  return tv_constant_create_lazy(description, recipe, 0, out_constant);
}

static tv_status import_encoded(tv_importer *importer, const stored_tensor *located,
                                const tv_tensor *description, tv_constant **out_constant) {
  tv_tensor encoded;
  tv_constant *stored = NULL;
  TV_TRY(tv_encoding_describe(located->encoding, description, &encoded));
  TV_TRY(tv_import_charge(importer, tv_import_resident_bytes(&encoded)));
  TV_TRY(import_stored(importer, located, &encoded, &stored));
  tv_status status = tv_constant_create_encoded(description, located->encoding, stored, out_constant);
  tv_constant_release(stored);
  return status;
}

tv_status tv_import_tensor(tv_importer *importer, const tv_message *tensor, tv_constant **out_constant) {
  tv_tensor description;
  TV_TRY(tv_import_description(tensor, ONNX_TENSOR_DIMS, tv_message_int(tensor, ONNX_TENSOR_DATA_TYPE),
                               &description));
  if (tv_message_has(tensor, ONNX_TENSOR_SEGMENT)) {
    return tv_fail(TV_UNSUPPORTED, "tensors stored in segments are not supported");
  }
  TV_TRY(tv_import_charge(importer, tv_import_resident_bytes(&description)));
  if (description.dtype == TV_STRING) {
    return import_string_tensor(tensor, &description, out_constant);
  }
  stored_tensor located;
  TV_TRY(locate(importer, tensor, &description, &located));
  return located.encoding.dtype != TV_UNDEFINED
             ? import_encoded(importer, &located, &description, out_constant)
             : import_stored(importer, &located, &description, out_constant);
}
