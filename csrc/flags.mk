# How the engine is compiled and linked, for the Python extension, the C libraries and the tests alike.
# Make includes this file and setup.py reads it, so it holds only lines of the form NAME += words.

FLAGS += -std=c11 -O2 -g0 -ffp-contract=off -fno-math-errno -fPIC -fvisibility=hidden
FLAGS += -pthread -D_GNU_SOURCE -Icsrc -Wall -Wextra

# For the files of csrc/python.
PYTHON_FLAGS += -DPy_LIMITED_API=0x030B0000 -DNPY_NO_DEPRECATED_API=NPY_1_7_API_VERSION
# For the files of csrc/api and csrc/generate in the Python extension, which exports only its init function.
HIDDEN_API_FLAGS += -DTOLVA_API=

# A file named *_<isa>.c is compiled only for the architecture that lists that ISA, with the ISA's flags.
ISAS_x86_64 += avx2 avx512
ISAS_aarch64 += neon
FLAGS_avx2 += -mavx2 -mfma -mf16c
FLAGS_avx512 += -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl

# What the assembler reads into opencl/driver/sources.c, unknown to the compiler's list of dependencies.
EMBEDDED += csrc/opencl/kernels/*.cl csrc/opencl/kernels/arguments.h

LIBS += -pthread -lm -ldl
# The build id keys the packed weights in .tolva files.
LINK_FLAGS_linux += -Wl,--build-id
