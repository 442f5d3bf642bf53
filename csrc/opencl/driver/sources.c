// The assembler embeds the files, so there is no generated code to keep in step.
#include "opencl/driver/sources.h"

#ifdef __APPLE__
#define EMBED(symbol, path) \
  __asm__(".const_data\n.private_extern _" symbol "\n_" symbol ":\n.incbin \"" path "\"\n.byte 0\n.text\n");
#else
#define EMBED(symbol, path)                                                      \
  __asm__(".pushsection .rodata\n.globl " symbol "\n.hidden " symbol "\n" symbol \
          ":\n"                                                                  \
          ".incbin \"" path "\"\n.byte 0\n.popsection\n");
#endif

#define TV_CL_SOURCE(name, file) EMBED("tv_cl_" #name "_source", "csrc/opencl/kernels/" file)
#include "opencl/driver/sources.def"
