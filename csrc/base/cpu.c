#include "base/cpu.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/checked.h"
#include "base/memory.h"
#include "base/system_file.h"
#include "base/text.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

enum { KIB = 1024, MAX_CACHES = 8 };

// Each comes after the one that it depends on.
static const struct {
  const char *name;
  tv_cpu_feature feature;
  tv_cpu_features needs;
} FEATURES[] = {
    {"avx2", TV_CPU_AVX2, 0},
    {"avx_vnni", TV_CPU_AVX_VNNI, TV_CPU_AVX2},
    {"avx512", TV_CPU_AVX512, TV_CPU_AVX2},
    {"avx512_vnni", TV_CPU_AVX512_VNNI, TV_CPU_AVX512},
    {"avx512_vbmi", TV_CPU_AVX512_VBMI, TV_CPU_AVX512},
    {"avx512_bf16", TV_CPU_AVX512_BF16, TV_CPU_AVX512},
    {"neon", TV_CPU_NEON, 0},
    {"neon_dotprod", TV_CPU_NEON_DOTPROD, TV_CPU_NEON},
};

static const struct {
  const char *name;
  tv_cpu_features needs;
  tv_cpu_features drops;
} ISAS[] = {
    {"avx512", TV_CPU_AVX512, 0},
    {"avx2", TV_CPU_AVX2, TV_CPU_AVX512},
    {"neon", TV_CPU_NEON, 0},
    {"portable", 0, TV_CPU_AVX2 | TV_CPU_NEON},
};

static tv_cpu cpu = {.l2_bytes = (size_t)512 * KIB};
static tv_phrase complaint;  // About the environment, or empty.

#if defined(__x86_64__)
// The builtins also check that the system saves the wide registers. Older compilers have none for F16C and
// AVX-VNNI.
static tv_cpu_features find_features(void) {
  enum { STRUCTURED_LEAF = 7, AVX_VNNI_BIT = 1 << 4 };
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool avx_vnni = __get_cpuid_count(STRUCTURED_LEAF, 1, &eax, &ebx, &ecx, &edx) && (eax & AVX_VNNI_BIT);
  __builtin_cpu_init();
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const tv_cpu_features narrow = (avx2 ? TV_CPU_AVX2 : 0) | (avx_vnni ? TV_CPU_AVX_VNNI : 0);
#ifdef TV_AVX512_EMULATED
  return narrow | TV_CPU_AVX_VNNI | TV_CPU_AVX512 | TV_CPU_AVX512_VNNI | TV_CPU_AVX512_BF16;
#else
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return narrow | (avx512 ? TV_CPU_AVX512 : 0) |
         (__builtin_cpu_supports("avx512vnni") ? TV_CPU_AVX512_VNNI : 0) |
         (__builtin_cpu_supports("avx512vbmi") ? TV_CPU_AVX512_VBMI : 0) |
         (__builtin_cpu_supports("avx512bf16") ? TV_CPU_AVX512_BF16 : 0);
#endif
}
#else
static tv_cpu_features find_features(void) {
#if defined(__aarch64__) && defined(__linux__)
  return TV_CPU_NEON | (getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? TV_CPU_NEON_DOTPROD : 0);
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
  return TV_CPU_NEON | TV_CPU_NEON_DOTPROD;
#elif defined(__aarch64__)
  return TV_CPU_NEON;
#else
  return 0;
#endif
}
#endif

static tv_cpu_features without(tv_cpu_features features, tv_cpu_features dropped) {
  features &= ~dropped;
  for (size_t index = 0; index < TV_COUNT_OF(FEATURES); index++) {
    if (FEATURES[index].needs & ~features) {
      features &= ~FEATURES[index].feature;
    }
  }
  return features;
}

static void complain_of_option(const char *option, bool is_first) {
  complaint = tv_phrase_format("%s%s %s", complaint.text, is_first ? "" : ",", option);
}

static tv_cpu_features feature_named(const char *name, size_t length) {
  for (size_t index = 0; index < TV_COUNT_OF(FEATURES); index++) {
    if (strlen(FEATURES[index].name) == length && strncmp(FEATURES[index].name, name, length) == 0) {
      return FEATURES[index].feature;
    }
  }
  complaint = tv_phrase_format("TOLVA_CPU_DISABLE has '%.*s', but the features are",
                               (int)tv_min((int64_t)length, 40), name);
  for (size_t index = 0; index < TV_COUNT_OF(FEATURES); index++) {
    complain_of_option(FEATURES[index].name, index == 0);
  }
  return 0;
}

static tv_cpu_features disabled_features(const char *list) {
  static const char separators[] = ", ";
  tv_cpu_features disabled = 0;
  for (list += strspn(list, separators); *list != '\0'; list += strspn(list, separators)) {
    const size_t length = strcspn(list, separators);
    disabled |= feature_named(list, length);
    list += length;
  }
  return disabled;
}

static bool runs_isa(size_t index) {
  return (ISAS[index].needs & ~cpu.offered) == 0;
}

static tv_cpu_features dropped_by_isa(const char *name) {
  for (size_t index = 0; index < TV_COUNT_OF(ISAS); index++) {
    if (runs_isa(index) && strcmp(ISAS[index].name, name) == 0) {
      return ISAS[index].drops;
    }
  }
  complaint = tv_phrase_format("TOLVA_ISA is '%.40s', but this processor runs only", name);
  for (size_t index = 0, count = 0; index < TV_COUNT_OF(ISAS); index++) {
    if (runs_isa(index)) {
      complain_of_option(ISAS[index].name, count++ == 0);
    }
  }
  return 0;
}

static void find_l2_cache(void) {
  const char *folder = "/sys/devices/system/cpu/cpu0/cache/index";
  for (int index = 0; index < MAX_CACHES; index++) {
    if (tv_system_number(tv_system_read("%s%d/level", folder, index).text) == 2 &&
        tv_system_read("%s%d/type", folder, index).text[0] != 'I') {
      const int64_t kibibytes = tv_system_number(tv_system_read("%s%d/size", folder, index).text);
      cpu.l2_bytes = kibibytes > 0 ? (size_t)kibibytes * KIB : cpu.l2_bytes;
      return;
    }
  }
}

static void look(void) {
  const char *disabled = getenv("TOLVA_CPU_DISABLE");
  const char *isa = getenv("TOLVA_ISA");
  cpu.offered = without(find_features(), disabled != NULL ? disabled_features(disabled) : 0);
  cpu.features = without(cpu.offered, isa != NULL && *isa != '\0' ? dropped_by_isa(isa) : 0);
  find_l2_cache();
}

const tv_cpu *tv_cpu_get(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  (void)pthread_once(&once, look);
  return &cpu;
}

const char *tv_cpu_feature_name(int index) {
  for (size_t row = 0; row < TV_COUNT_OF(FEATURES); row++) {
    if (tv_cpu_has(FEATURES[row].feature) && index-- == 0) {
      return FEATURES[row].name;
    }
  }
  return NULL;
}

const char *tv_cpu_isa_name(int index) {
  (void)tv_cpu_get();
  for (size_t row = 0; row < TV_COUNT_OF(ISAS); row++) {
    if (runs_isa(row) && index-- == 0) {
      return ISAS[row].name;
    }
  }
  return NULL;
}

tv_status tv_cpu_check_environment(void) {
  (void)tv_cpu_get();
  return complaint.text[0] != '\0' ? tv_fail(TV_CONFIG_ERROR, "%s", complaint.text) : TV_OK;
}
