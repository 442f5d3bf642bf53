// host MODEL [PLUGIN [DEVICE]]: runs a model on a row of 64 numbers from -2 up, in steps of 1/16. Prints the
// first step's device, and then the output. The model is loaded from bytes that are gone by the time it runs.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tolva/tolva.h>

enum { COUNT = 64, MAX_BYTES = 1 << 20 };

static void check(tolva_error *error) {
  if (error) {
    (void)fprintf(stderr, "%s\n", tolva_error_message(error));
    _Exit(1);
  }
}

static tolva_model *load(tolva_runtime *runtime, const char *path) {
  static _Alignas(4096) char bytes[MAX_BYTES];
  FILE *file = fopen(path, "rb");
  const size_t size = fread(bytes, 1, sizeof bytes, file);
  (void)fclose(file);
  tolva_model *model = NULL;
  check(tolva_model_load_bytes(runtime, bytes, size, NULL, &model));
  memset(bytes, 0xFF, size);
  return model;
}

int main(int argc, char **argv) {
  check(argc > 2 ? tolva_load_plugin(argv[2]) : NULL);
  const tolva_device device = {.size = sizeof device, .name = argc > 3 ? argv[3] : "cpu"};
  const tolva_runtime_options options = {.size = sizeof options, .devices = &device, .device_count = 1};
  tolva_runtime *runtime = NULL;
  check(tolva_runtime_create(&options, &runtime));
  tolva_model *model = load(runtime, argv[1]);

  float row[COUNT];
  for (int index = 0; index < COUNT; index++) {
    row[index] = (float)index / 16 - 2;
  }
  tolva_array *input = NULL;
  tolva_array *output = NULL;
  tolva_plan *plan = NULL;
  check(tolva_array_wrap(TOLVA_FLOAT32, &(tolva_shape){2, {1, COUNT}}, row, sizeof row, &input));
  check(tolva_model_run(model, &input, 1, &output, 1, NULL));
  check(tolva_model_plan(model, &plan));
  puts(plan->steps[0]->device);
  for (size_t index = 0; index < tolva_array_count(output); index++) {
    printf("%.9g\n", ((const float *)tolva_array_data(output))[index]);
  }
  tolva_plan_release(plan);
  tolva_array_release(output);
  tolva_array_release(input);
  tolva_model_release(model);
  tolva_runtime_release(runtime);
  return 0;
}
