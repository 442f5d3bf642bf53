#include "tensor/encoded_codes.h"

#include "base/map.h"
#include "base/memory.h"

enum { CODES, SCALES, ZEROS, OPERANDS };

typedef struct coding {
  tv_constant *operands[OPERANDS];  // On the way back there is only the first, which holds the encoded bytes.
  tv_encoding encoding;
} coding;

// Signed codes are 128 lower than their levels. It serves both ways.
static void shift_codes(tv_dtype dtype, int64_t count, const uint8_t *source, uint8_t *target) {
  const uint8_t sign = dtype == TV_INT8 ? 0x80 : 0;
  for (int64_t index = 0; index < count; index++) {
    target[index] = source[index] ^ sign;
  }
}

static void encode(tv_encoding encoding, const tv_tensor operands[OPERANDS], void *bytes) {
  const int64_t count = tv_tensor_count(&operands[CODES]);
  const tv_blocks blocks = tv_blocks_at(encoding, count, bytes);
  shift_codes(operands[CODES].dtype, count, operands[CODES].data, blocks.levels);
  for (int64_t line = 0; line < count / encoding.length; line++) {
    uint8_t zero = 0;
    shift_codes(operands[CODES].dtype, 1, (const uint8_t *)operands[ZEROS].data + line, &zero);
    for (int64_t row = 0; row < encoding.length; row += encoding.block) {
      tv_blocks_set_grid(&blocks, tv_line_block(encoding, line, row),
                         ((const float *)operands[SCALES].data)[line], zero);
    }
  }
}

static tv_status load_encoded(void *context, const tv_tensor *description, tv_tensor *out_tensor) {
  const coding *recipe = context;
  tv_tensor operands[OPERANDS] = {0};
  tv_status status = TV_OK;
  for (int index = 0; status == TV_OK && index < OPERANDS; index++) {
    status = tv_constant_load(recipe->operands[index], &operands[index]);
  }
  *out_tensor = *description;
  status = status ? status : tv_tensor_allocate(out_tensor, NULL);
  if (status == TV_OK) {
    encode(recipe->encoding, operands, out_tensor->data);
  }
  for (int index = 0; index < OPERANDS; index++) {
    tv_tensor_release(&operands[index]);
  }
  return status;
}

static tv_status load_codes(void *context, const tv_tensor *description, tv_tensor *out_tensor) {
  const coding *recipe = context;
  const int64_t count = tv_tensor_count(description);
  tv_tensor encoded;
  TV_TRY(tv_constant_load(recipe->operands[0], &encoded));
  *out_tensor = *description;
  tv_status status = tv_tensor_allocate(out_tensor, NULL);
  if (status == TV_OK) {
    shift_codes(description->dtype, count, tv_blocks_at(recipe->encoding, count, encoded.data).levels,
                out_tensor->data);
  }
  tv_tensor_release(&encoded);
  return status;
}

static void release_coding(void *context) {
  coding *recipe = context;
  for (int index = 0; index < OPERANDS; index++) {
    tv_constant_release(recipe->operands[index]);
  }
  tv_free(recipe);
}

static tv_status create_lazy(const coding *parts, const tv_tensor *description, tv_recipe recipe,
                             uint64_t identity, tv_constant **out_constant) {
  coding *context = tv_allocate(1, sizeof *context);
  if (context == NULL) {
    return tv_out_of_memory();
  }
  *context = *parts;
  for (int index = 0; index < OPERANDS && parts->operands[index] != NULL; index++) {
    recipe.depth = (int)tv_max(recipe.depth, tv_constant_retain(parts->operands[index])->recipe.depth + 1);
  }
  recipe.release = release_coding;
  recipe.context = context;
  return tv_constant_create_lazy(description, recipe, identity, out_constant);
}

static tv_status entrust_codes(void *context, tv_constant *keeper) {
  const coding *recipe = context;
  const tv_constant *codes = recipe->operands[CODES];
  if (!tv_constant_needs_keeper(codes)) {
    return TV_OK;
  }
  tv_constant *own_keeper = NULL;
  TV_TRY(create_lazy(&(coding){{keeper}, recipe->encoding}, &codes->tensor, (tv_recipe){.load = load_codes},
                     0, &own_keeper));
  tv_status status = tv_constant_entrust(codes, own_keeper);
  tv_constant_release(own_keeper);
  return status;
}

tv_status tv_constant_from_codes(tv_constant *codes, tv_constant *scales, tv_constant *zeros,
                                 tv_encoding encoding, tv_constant **out_constant) {
  const uint64_t identities[] = {codes->identity, scales->identity, zeros->identity};
  const uint64_t identity = tv_encoded_identity("coded", tv_hash(0, identities, sizeof identities), encoding);
  tv_tensor weights;
  tv_tensor bytes;
  tv_constant *stored = NULL;
  TV_TRY(tv_tensor_init(&weights, TV_FLOAT32, codes->tensor.rank, codes->tensor.dims));
  TV_TRY(tv_encoding_describe(encoding, &weights, &bytes));
  TV_TRY(create_lazy(&(coding){{codes, scales, zeros}, encoding}, &bytes,
                     (tv_recipe){.load = load_encoded, .entrust = entrust_codes}, identity, &stored));
  tv_status status = tv_constant_create_encoded(&weights, encoding, stored, out_constant);
  tv_constant_release(stored);
  return status;
}
