// Stands between tolva and the real ICD loader: counts calls, fails a chosen one, and can disguise the
// device.
//
// Every argument of these functions is an integer or a pointer, so one signature forwards them all.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OUT_OF_RESOURCES = -5, MAX_WORK_GROUP_SIZE = 0x1004, LOCAL_MEM_TYPE = 0x1022, EXTENSIONS = 0x1030 };

typedef intptr_t word;
typedef word (*function)(word, word, word, word, word, word, word, word, word);

long calls_until_fault = -1;
const char *failed_function;
long live_buffers;

static void disguise(int query, void *answer) {
  if (query == MAX_WORK_GROUP_SIZE && getenv("DISGUISE_GROUP_SIZE")) {
    *(size_t *)answer = strtoul(getenv("DISGUISE_GROUP_SIZE"), NULL, 10);
  } else if (query == LOCAL_MEM_TYPE && getenv("DISGUISE_LOCAL_MEMORY")) {
    *(uint32_t *)answer = 1;
  } else if (query == EXTENSIONS && getenv("DISGUISE_HALF")) {
    strcpy(answer, "cl_khr_fp16");
  }
}

static void keep_source(uint32_t count, const char **parts) {
  FILE *file = getenv("LAST_SOURCE") ? fopen(getenv("LAST_SOURCE"), "w") : NULL;
  for (uint32_t part = 0; file && part < count; part++) {
    fputs(parts[part], file);
  }
  if (file) {
    fclose(file);
  }
}

// `result_code` is the position of the argument that gets the code, or -1 if the function returns it.
static word forward(const char *name, int result_code, const word *arguments) {
  if (strncmp(name, "clRelease", strlen("clRelease")) != 0 && calls_until_fault-- == 0) {
    failed_function = name;
    if (result_code >= 0) {
      *(int32_t *)arguments[result_code] = OUT_OF_RESOURCES;
    }
    return result_code >= 0 ? 0 : OUT_OF_RESOURCES;
  }
  if (strcmp(name, "clCreateProgramWithSource") == 0) {
    keep_source((uint32_t)arguments[1], (const char **)arguments[2]);
  }
  const word result = ((function)dlsym(dlopen("libOpenCL.so.1", RTLD_NOW), name))(
      arguments[0], arguments[1], arguments[2], arguments[3], arguments[4], arguments[5], arguments[6],
      arguments[7], arguments[8]);
  if (strcmp(name, "clGetDeviceInfo") == 0) {
    disguise((int)arguments[1], (void *)arguments[3]);
  }
  live_buffers += (strcmp(name, "clCreateBuffer") == 0) - (strcmp(name, "clReleaseMemObject") == 0);
  return result;
}

#define FORWARD(name, result_code)                                                        \
  long count_##name;                                                                      \
  word cl##name(word a, word b, word c, word d, word e, word f, word g, word h, word i) { \
    count_##name++;                                                                       \
    return forward("cl" #name, result_code, (const word[]){a, b, c, d, e, f, g, h, i});   \
  }

FORWARD(GetPlatformIDs, -1)
FORWARD(GetPlatformInfo, -1)
FORWARD(GetDeviceIDs, -1)
FORWARD(GetDeviceInfo, -1)
FORWARD(CreateContext, 5)
FORWARD(ReleaseContext, -1)
FORWARD(CreateCommandQueue, 3)
FORWARD(CreateBuffer, 4)
FORWARD(ReleaseMemObject, -1)
FORWARD(CreateProgramWithSource, 4)
FORWARD(CreateProgramWithBinary, 6)
FORWARD(BuildProgram, -1)
FORWARD(GetProgramInfo, -1)
FORWARD(GetProgramBuildInfo, -1)
FORWARD(ReleaseProgram, -1)
FORWARD(CreateKernel, 2)
FORWARD(ReleaseKernel, -1)
FORWARD(SetKernelArg, -1)
FORWARD(GetKernelInfo, -1)
FORWARD(GetKernelArgInfo, -1)
FORWARD(GetKernelWorkGroupInfo, -1)
FORWARD(EnqueueNDRangeKernel, -1)
FORWARD(EnqueueReadBuffer, -1)
FORWARD(EnqueueWriteBuffer, -1)
FORWARD(EnqueueMarkerWithWaitList, -1)
FORWARD(Flush, -1)
FORWARD(SetEventCallback, -1)
FORWARD(GetEventInfo, -1)
FORWARD(WaitForEvents, -1)
FORWARD(GetEventProfilingInfo, -1)
FORWARD(ReleaseEvent, -1)
