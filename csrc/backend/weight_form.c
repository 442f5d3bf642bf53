#include "backend/weight_form.h"

#include "backend/packed_image.h"
#include "backend/transfer.h"
#include "backend/unpack.h"

static tv_status load_as(const tv_constant *constant, tv_dtype dtype, tv_tensor *out_tensor) {
  if (dtype == constant->tensor.dtype) {
    return tv_constant_load(constant, out_tensor);
  }
  TV_TRY(tv_tensor_init(out_tensor, dtype, constant->tensor.rank, constant->tensor.dims));
  tv_tensor source = {0};
  TV_TRY(tv_constant_load(constant, &source));
  tv_status status = tv_tensor_allocate(out_tensor, NULL);
  if (!status) {
    tv_tensor_copy(&source, out_tensor, NULL);
  }
  tv_tensor_release(&source);
  return status;
}

static tv_status move_to_device(tv_tensor *tensor, const tv_residence *place) {
  tv_tensor source = *tensor;
  *tensor = (tv_tensor){0};
  tv_status status = tv_tensor_init(tensor, source.dtype, source.rank, source.dims);
  if (!status) {
    tv_tensor_set_order(tensor, place->order);
    tensor->device = place->device;
    status = tv_transfer_allocate(tensor, NULL);
  }
  status = status ? status : tv_transfer(NULL, &source, tensor, NULL);
  tv_tensor_release(&source);
  if (status) {
    tv_tensor_release(tensor);
  }
  return status;
}

tv_status tv_weight_form_make_plain(tv_weight_form *made, const tv_constant *constant) {
  const tv_packing *packing = &made->packing;
  TV_TRY(load_as(constant, packing->dtype, &made->tensor));
  made->bytes = tv_tensor_bytes(&made->tensor);
  return packing->parameter_bytes ? move_to_device(&made->tensor, packing->parameters) : TV_OK;
}

tv_status tv_weight_form_make_packed(tv_weight_form *made, const tv_constant *constant,
                                     const tv_constant *const *companions, tv_blob *image,
                                     tv_weight_memory *memory) {
  const tv_packing *packing = &made->packing;
  made->bytes = packing->bytes;
  const char *in_image = image ? tv_packed_image_find(image, constant->identity, packing) : NULL;
  if (in_image) {
    const size_t offset = (size_t)(in_image - (const char *)image->data);
    TV_TRY(tv_blob_slice(image, offset, packing->bytes, &made->packed));
    made->is_pinned = true;
    return TV_OK;
  }
  tv_tensor sources[1 + TV_MAX_COMPANIONS] = {0};
  tv_status status = load_as(constant, packing->dtype, &sources[0]);
  for (int index = 0; !status && index < TV_MAX_COMPANIONS && companions[index]; index++) {
    status = tv_constant_load(companions[index], &sources[1 + index]);
  }
  status = status ? status : tv_weight_memory_allocate(memory, packing->bytes, &made->packed);
  if (!status) {
    packing->pack(sources, packing->parameters, made->packed->data);
  }
  for (size_t index = 0; index < TV_COUNT_OF(sources); index++) {
    tv_tensor_release(&sources[index]);
  }
  return status;
}

tv_status tv_weight_form_offer_as_keeper(tv_weight_form *made, const tv_constant *constant) {
  const bool is_reversible = made->packed
                                 ? tv_packing_is_reversible(&made->packing, constant)
                                 : !made->tensor.device && tv_constant_fits(constant, made->tensor.dtype);
  if (!is_reversible || !tv_constant_needs_keeper(constant)) {
    return TV_OK;
  }
  tv_constant *keeper = NULL;
  TV_TRY(made->packed ? tv_unpacked_constant(constant, &made->packing, made->packed, &keeper)
                      : tv_constant_create(&made->tensor, 0, &keeper));
  made->is_pinned = true;
  tv_status status = tv_constant_entrust(constant, keeper);
  tv_constant_release(keeper);
  return status;
}

void tv_weight_form_drop(tv_weight_form *made) {
  tv_blob_release(made->packed);
  made->packed = NULL;
  tv_tensor_release(&made->tensor);
  made->is_made = false;
}
