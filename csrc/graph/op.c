#include "graph/op.h"

#include <string.h>

static const tv_port *port_at(const tv_port *ports, int index) {
  for (int place = 0; ports != NULL && ports[place].name != NULL; place++) {
    if (place == index || (place < index && (ports[place].flags & TV_VARIADIC))) {
      return &ports[place];
    }
  }
  return NULL;
}

int tv_port_count(const tv_port *ports) {
  int count = 0;
  while (ports != NULL && ports[count].name != NULL) {
    count++;
  }
  return count;
}

const tv_port *tv_op_input(const tv_op *op, int index) {
  return port_at(op->inputs, index);
}

const tv_port *tv_op_output(const tv_op *op, int index) {
  return port_at(op->outputs, index);
}

const tv_attribute_spec *tv_op_attribute(const tv_op *op, const char *name) {
  for (const tv_attribute_spec *spec = op->attributes; spec != NULL && spec->value.name != NULL; spec++) {
    if (strcmp(spec->value.name, name) == 0) {
      return spec;
    }
  }
  return NULL;
}

bool tv_op_is(const tv_op *op, const char *domain, const char *name) {
  return strcmp(op->name, name) == 0 && strcmp(tv_op_domain(op), domain != NULL ? domain : "") == 0;
}
