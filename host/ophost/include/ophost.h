/* What a C kernel gets from ophost: the thread pool, and vectors as wide as the instruction set
 * for which it is being compiled. Load the library with `ophost.CLibrary`. */
#ifndef OPHOST_H
#define OPHOST_H

#include <stddef.h>
#include <stdint.h>

#define OPH_ABI_VERSION 1

/* Marks a function for Python to call. `CLibrary` reads the prototype that follows the mark. */
#define OPH_EXPORT __attribute__((visibility("default")))
#define OPH_INLINE static inline __attribute__((always_inline))

/* An exported function or a task returns one of these. */
enum { OPH_OK = 0, OPH_NO_MEMORY = 1 };

#if defined(__AVX512F__)
#define OPH_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define OPH_VECTOR_BYTES 32
#else
#define OPH_VECTOR_BYTES 16
#endif

/* A vector of `type` that may be loaded from and stored to any address of such an element. */
#define OPH_VECTOR(type) \
    type __attribute__((vector_size(OPH_VECTOR_BYTES), aligned(sizeof(type)), may_alias))

typedef int (*oph_task)(void *closure, int64_t index);
typedef int (*oph_runner)(oph_task task, void *closure, int64_t count, int64_t work);

/* Weak, so that a library may be made of several files. */
__attribute__((weak)) oph_runner oph_host_runner;

__attribute__((weak, visibility("default"))) int oph_connect(void *runner) {
    oph_host_runner = (oph_runner)runner;
    return OPH_ABI_VERSION;
}

/* Call task(closure, i) for each i below `count`, in any order, on the host's threads.
 * `work` is a rough count of the element operations of all tasks together: a small job runs on
 * the calling thread. Returns the status of the first task to fail, or OPH_OK. */
OPH_INLINE int oph_parallel_for(oph_task task, void *closure, int64_t count, int64_t work) {
    return oph_host_runner(task, closure, count, work);
}

#endif
