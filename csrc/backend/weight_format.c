#include "backend/weight_format.h"

#include <stdlib.h>
#include <string.h>

// Narrowing anything smaller saves nothing that could be measured.
#define MIN_NARROWED_COUNT 4096

// With these blocks a weight takes 8.6 and 5.25 bits, scale and zero point included.
static const tv_weight_format FORMATS[] = {{TV_FLOAT16, 0}, {TV_BFLOAT16, 0}, {TV_INT8, 64}, {TV_INT4, 32}};

static tv_status parse_block(const char *text, int *out_block) {
  const bool is_number = *text != '\0' && strspn(text, "0123456789") == strlen(text);
  const long block = is_number ? strtol(text, NULL, 10) : 0;
  if (block < TV_MIN_WEIGHT_BLOCK || block > TV_MAX_WEIGHT_BLOCK || block % TV_MIN_WEIGHT_BLOCK != 0) {
    return tv_fail(TV_CONFIG_ERROR, "the block size of weights must be a multiple of %d up to %d, not '%s'",
                   TV_MIN_WEIGHT_BLOCK, TV_MAX_WEIGHT_BLOCK, text);
  }
  *out_block = (int)block;
  return TV_OK;
}

tv_status tv_weight_format_parse(const char *text, tv_weight_format *out_format) {
  *out_format = (tv_weight_format){TV_UNDEFINED, 0};
  if (text == NULL) {
    return TV_OK;
  }
  for (size_t index = 0; index < sizeof FORMATS / sizeof *FORMATS; index++) {
    const char *name = tv_dtype_name(FORMATS[index].dtype);
    const size_t length = strlen(name);
    if (strncmp(text, name, length) == 0 &&
        (text[length] == '\0' || (text[length] == ':' && FORMATS[index].block > 0))) {
      *out_format = FORMATS[index];
      return text[length] == ':' ? parse_block(text + length + 1, &out_format->block) : TV_OK;
    }
  }
  return tv_fail(
      TV_CONFIG_ERROR,
      "weights must be 'float16', 'bfloat16', 'int8' or 'int4', the last two perhaps with a block size "
      "as in 'int4:64', not '%s'",
      text);
}

tv_weight_format tv_weight_format_for(tv_weight_format asked, const tv_constant *weight) {
  const tv_tensor *tensor = &weight->tensor;
  const bool narrows = asked.dtype != TV_UNDEFINED && tv_dtypes_have(TV_FLOATS_TO_32, tensor->dtype) &&
                       tv_dtype_bits(asked.dtype) < tv_dtype_bits(tensor->dtype) &&
                       tv_tensor_count(tensor) >= MIN_NARROWED_COUNT;
  return narrows ? asked : (tv_weight_format){tensor->dtype, 0};
}
