#include "base/call_stack.h"

#include <pthread.h>
#include <stdint.h>
#include <sys/mman.h>

#include "base/lock.h"

enum {
  // Bodies that are nested to the limit take about two thirds of this.
  ENOUGH_BYTES = 1 << 20,
  // What drivers expect of a thread. Only the pages that are touched cost memory.
  LARGE_BYTES = 8 << 20,
  GUARD_BYTES = 128 << 10,
};

// Calls work(context) with the stack pointer at `top`, after storing the present one. The frame pointer leads
// debuggers and unwinders back across the gap.
tv_status tv_call_at(void *context, tv_work work, void *top, void **out_left) __asm__("tv_call_at");

#ifdef __APPLE__
#define FUNCTION_LABEL ".private_extern tv_call_at\ntv_call_at:\n"
#define SECTION(code) ".text\n" code
#else
#define FUNCTION_LABEL ".globl tv_call_at\n.hidden tv_call_at\n.type tv_call_at, %function\ntv_call_at:\n"
#define SECTION(code) ".pushsection .text\n" code ".size tv_call_at, . - tv_call_at\n.popsection\n"
#endif
#define DEFINE_CALL_AT(code) \
  __asm__(SECTION(".p2align 4\n" FUNCTION_LABEL ".cfi_startproc\n" code ".cfi_endproc\n"))

#if defined(__x86_64__)
DEFINE_CALL_AT(
    "push %rbp\n"
    ".cfi_def_cfa_offset 16\n"
    ".cfi_offset %rbp, -16\n"
    "mov %rsp, %rbp\n"
    ".cfi_def_cfa_register %rbp\n"
    "mov %rsp, (%rcx)\n"
    "mov %rdx, %rsp\n"
    "call *%rsi\n"
    "leave\n"
    ".cfi_def_cfa %rsp, 8\n"
    "ret\n");
#elif defined(__aarch64__)
DEFINE_CALL_AT(
    "stp x29, x30, [sp, #-16]!\n"
    ".cfi_def_cfa_offset 16\n"
    ".cfi_offset x29, -16\n"
    ".cfi_offset x30, -8\n"
    "mov x29, sp\n"
    ".cfi_def_cfa_register x29\n"
    "str x29, [x3]\n"
    "mov sp, x2\n"
    "blr x1\n"
    "mov sp, x29\n"
    "ldp x29, x30, [sp], #16\n"
    ".cfi_def_cfa sp, 0\n"
    "ret\n");
#else
// Other processors stay on the thread's own stack.
tv_status tv_call_at(void *context, tv_work work, void *top, void **out_left) {
  (void)top;
  (void)out_left;
  return work(context);
}
#endif

static _Thread_local struct {
  bool is_measured;
  uintptr_t low;  // Of its own stack. Both are 0 if the system does not tell.
  uintptr_t high;
  void *left_at;  // Where it left its own stack, while it is on a large one.
} this_thread;

// Lies at the top of the stack that it stands for.
typedef struct large_stack {
  _Alignas(16) struct large_stack *next;
} large_stack;

// Stacks are kept for ever, so there are as many as calls have needed at one time.
static struct {
  tv_lock lock;
  large_stack *first;
} idle;

static void measure_own_stack(void) {
  this_thread.is_measured = true;
#if defined(__linux__)
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
    void *low = NULL;
    size_t size = 0;
    (void)pthread_attr_getstack(&attributes, &low, &size);
    (void)pthread_attr_destroy(&attributes);
    this_thread.low = (uintptr_t)low;
    this_thread.high = (uintptr_t)low + size;
  }
#elif defined(__APPLE__)
  this_thread.high = (uintptr_t)pthread_get_stackaddr_np(pthread_self());
  this_thread.low = this_thread.high - pthread_get_stacksize_np(pthread_self());
#endif
}

// A coroutine's stack lies elsewhere, and its size is unknown.
static bool has_room(void) {
  if (!this_thread.is_measured) {
    measure_own_stack();
  }
  const uintptr_t here = (uintptr_t)__builtin_frame_address(0);
  return this_thread.left_at != NULL || (here >= this_thread.low + ENOUGH_BYTES && here <= this_thread.high);
}

static large_stack *borrow_stack(void) {
  tv_lock_acquire(&idle.lock);
  large_stack *stack = idle.first;
  idle.first = stack != NULL ? stack->next : NULL;
  tv_lock_release(&idle.lock);
  if (stack != NULL) {
    return stack;
  }
  int flags = MAP_PRIVATE | MAP_ANONYMOUS;
#ifdef MAP_STACK
  flags |= MAP_STACK;
#endif
  char *memory = mmap(NULL, LARGE_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (memory == MAP_FAILED) {
    return NULL;
  }
  (void)mprotect(memory, GUARD_BYTES, PROT_NONE);
  return (large_stack *)(memory + LARGE_BYTES) - 1;
}

static void return_stack(large_stack *stack) {
  tv_lock_acquire(&idle.lock);
  stack->next = idle.first;
  atomic_signal_fence(memory_order_release);  // A fork must not see the two stores swapped.
  idle.first = stack;
  tv_lock_release(&idle.lock);
}

tv_status tv_on_large_stack(tv_work work, void *context) {
  if (has_room()) {
    return work(context);
  }
  large_stack *stack = borrow_stack();
  if (stack == NULL) {
    return tv_out_of_memory();
  }
  tv_status status = tv_call_at(context, work, stack, &this_thread.left_at);
  this_thread.left_at = NULL;
  return_stack(stack);
  return status;
}

tv_status tv_on_own_stack(tv_work work, void *context) {
  void *own = this_thread.left_at;
  if (own == NULL) {
    return work(context);
  }
  // The work may make calls of its own, and a greenlet may return to any of them first. So the thread keeps
  // nothing of this call meanwhile.
  this_thread.left_at = NULL;
  void *large = NULL;
  tv_status status = tv_call_at(context, work, own, &large);
  this_thread.left_at = own;
  return status;
}
