// Attributes between the engine's form and the plugin's.
#include <string.h>

#include "plugin/context.h"

_Static_assert((int)TOLVA_TENSOR == TV_ATTRIBUTE_TENSOR && (int)TOLVA_STRINGS == TV_ATTRIBUTE_STRINGS,
               "the types have the same numbers");

static tv_status show_tensor(tolva_context *context, const tv_constant *constant, tolva_attribute *shown) {
  tolva_tensor *described = TV_REGION_NEW(&context->region, tolva_tensor, 1);
  if (!described) {
    return tv_out_of_memory();
  }
  tv_tensor tensor;
  TV_TRY(tv_constant_load(constant, &tensor));
  tv_plugin_show_tensor(&tensor, described);
  shown->tensor = described;
  tv_status status = TV_ARRAY_PUSH_IN(&context->region, &context->held, tensor.storage);
  if (status) {
    tv_tensor_release(&tensor);
  }
  return status;
}

static tv_status show_texts(tolva_context *context, const tv_attribute *attribute, tolva_attribute *shown) {
  const char **texts = TV_REGION_NEW(&context->region, const char *, attribute->count);
  for (int64_t index = 0; texts && index < attribute->count; index++) {
    texts[index] = attribute->strings[index]->bytes;
  }
  shown->texts = texts;
  return texts ? TV_OK : tv_out_of_memory();
}

static tv_status show(tolva_context *context, const tv_attribute *attribute, tolva_attribute *shown) {
  *shown = (tolva_attribute){.size = sizeof *shown,
                             .name = attribute->name,
                             .type = (int32_t)attribute->type,
                             .count = attribute->count};
  switch (attribute->type) {
    case TV_ATTRIBUTE_INT:
      shown->integer = attribute->integer;
      return TV_OK;
    case TV_ATTRIBUTE_FLOAT:
      shown->number = attribute->number;
      return TV_OK;
    case TV_ATTRIBUTE_STRING:
      shown->text = attribute->text;
      return TV_OK;
    case TV_ATTRIBUTE_TENSOR:
      return show_tensor(context, attribute->tensor, shown);
    case TV_ATTRIBUTE_INTS:
      shown->integers = attribute->integers;
      return TV_OK;
    case TV_ATTRIBUTE_FLOATS:
      shown->numbers = attribute->numbers;
      return TV_OK;
    case TV_ATTRIBUTE_STRINGS:
      return show_texts(context, attribute, shown);
    default:
      return tv_fail(TV_UNSUPPORTED, "attribute '%s' is %s, which a plugin cannot read", attribute->name,
                     tv_attribute_type_name(attribute->type));
  }
}

const tolva_attribute *tv_plugin_attribute(tolva_context *context, const char *name) {
  const tv_attribute *attribute = context->node && name ? tv_node_attribute(context->node, name) : NULL;
  if (!attribute) {
    return NULL;
  }
  tolva_attribute *shown = TV_REGION_NEW(&context->region, tolva_attribute, 1);
  tv_status status = shown ? show(context, attribute, shown) : tv_out_of_memory();
  bool failed = status != TV_OK;
  tv_plugin_check(context, status);
  return failed ? NULL : shown;
}

static const void *copy_items(tv_region *region, const void *items, int64_t count, size_t size) {
  return count > 0 ? tv_region_copy(region, items, (size_t)count, size) : tv_region_allocate(region, 0, size);
}

static const tv_string *const *copy_texts(tv_region *region, const char *const *texts, int64_t count) {
  const tv_string **strings = TV_REGION_NEW(region, const tv_string *, count);
  for (int64_t index = 0; strings && index < count; index++) {
    const char *text = texts[index] ? texts[index] : "";
    strings[index] = tv_string_create(region, text, strlen(text));
    if (!strings[index]) {
      return NULL;
    }
  }
  return strings;
}

static tv_status read_value(const tolva_attribute *given, tv_region *region, tv_attribute *value) {
  const char *text = given->text ? given->text : "";
  const void *copy = value;
  tv_tensor tensor;
  switch (given->type) {
    case TOLVA_INT:
      value->integer = given->integer;
      break;
    case TOLVA_FLOAT:
      value->number = given->number;
      break;
    case TOLVA_STRING:
      value->count = (int64_t)strlen(text);
      copy = value->text = tv_region_text(region, text, strlen(text));
      break;
    case TOLVA_TENSOR:
      TV_TRY(tv_plugin_read_tensor(given->tensor, &tensor));
      return tv_constant_create(&tensor, 0, &value->tensor);
    case TOLVA_INTS:
      copy = value->integers = copy_items(region, given->integers, given->count, sizeof(int64_t));
      break;
    case TOLVA_FLOATS:
      copy = value->numbers = copy_items(region, given->numbers, given->count, sizeof(float));
      break;
    default:
      value->strings = copy_texts(region, given->texts, given->count);
      copy = (const void *)value->strings;
  }
  return copy ? TV_OK : tv_out_of_memory();
}

static bool is_well_formed(const tolva_attribute *given) {
  switch (given->type) {
    case TOLVA_INTS:
      return given->count == 0 || (given->count > 0 && given->integers);
    case TOLVA_FLOATS:
      return given->count == 0 || (given->count > 0 && given->numbers);
    case TOLVA_STRINGS:
      return given->count == 0 || (given->count > 0 && given->texts);
    default:
      return given->type >= TOLVA_INT && given->type <= TOLVA_TENSOR;
  }
}

tv_status tv_plugin_read_attribute(const tolva_attribute *list, int index, tv_region *region,
                                   tv_attribute_spec *out_spec) {
  tolva_attribute given;
  TV_TRY(tv_struct_read_item(list, (size_t)index, &given, sizeof given));
  if (!given.name || !is_well_formed(&given)) {
    return tv_fail(TV_CONFIG_ERROR, "attribute %d needs a name, a type and a value of that type", index);
  }
  *out_spec =
      (tv_attribute_spec){.value = {.name = tv_region_text(region, given.name, strlen(given.name)),
                                    .type = (tv_attribute_type)given.type,
                                    .count = given.count},
                          .required = given.required != 0,
                          .has_default = !given.required && (given.type != TOLVA_TENSOR || given.tensor)};
  if (!out_spec->value.name) {
    return tv_out_of_memory();
  }
  return out_spec->has_default ? read_value(&given, region, &out_spec->value) : TV_OK;
}
