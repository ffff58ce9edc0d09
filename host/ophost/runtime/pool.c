/* The one thread pool, shared by numba and C kernels, and the detection of instruction sets.
 *
 * Each thread starts on its own share of a job's tasks. So from one operator to the next it gets
 * the same part of an array, which is in its cache: fetching it from another core's can cost more
 * than the arithmetic. The caller works too, and a thread that is done takes from the end of the
 * others' shares, so a job never waits for a worker that is asleep. One job runs at a time: a
 * nested or concurrent one runs on its own caller's thread. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <string.h>
#include <time.h>
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "ophost.h"

enum {
    SMALL_WORK = 32768, /* below this, handing tasks over costs more than it saves */
    SPIN_NS = 200000,   /* spans the Python between two operators; waking a thread is slower */
};

enum { MOST_SHARES = 256 };

static struct {
    /* Written only while no task is unclaimed or running, and read only after a claim. */
    oph_task task;
    void *closure;
    int64_t count, unit; /* a unit is one task, unless there are too many to count in 32 bits */
    atomic_int status, share_count;
    atomic_uint number; /* goes up as a job starts */
    _Alignas(128) _Atomic int64_t unfinished; /* units */
    struct {
        _Alignas(128) _Atomic uint64_t units; /* the unclaimed ones: end << 32 | begin */
    } shares[MOST_SHARES];
} job;

static atomic_flag busy = ATOMIC_FLAG_INIT;
static atomic_int threads = 1, sleepers;
static int workers; /* guarded by `busy` */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER, resized = PTHREAD_COND_INITIALIZER;

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static int run_range(oph_task task, void *closure, int64_t begin, int64_t end) {
    int status = OPH_OK;
    for (int64_t i = begin; i < end && status == OPH_OK; i++) status = task(closure, i);
    return status;
}

/* Runs shrink as a share drains, which evens out the finish. Returns how many units it ran. */
static int64_t drain(int share, bool is_own) {
    int64_t done = 0;
    for (uint64_t units = atomic_load(&job.shares[share].units);;) {
        uint64_t begin = (uint32_t)units, end = units >> 32;
        if (begin == end) return done;
        uint64_t run = 1 + (end - begin) / 4, left = is_own ? units + run : units - (run << 32);
        if (!atomic_compare_exchange_weak(&job.shares[share].units, &units, left)) continue;
        if (atomic_load(&job.status) == OPH_OK) {
            int64_t first = (is_own ? begin : end - run) * job.unit, last = first + run * job.unit;
            int ok = OPH_OK;
            int status =
                run_range(job.task, job.closure, first, last < job.count ? last : job.count);
            if (status != OPH_OK) atomic_compare_exchange_strong(&job.status, &ok, status);
        }
        done += run;
        units = left;
    }
}

static void work_on_job(int id) {
    int count = atomic_load(&job.share_count);
    for (int i = 0; i < count; i++) {
        int64_t done = drain((id + i) % count, i == 0 && id < count);
        if (done) atomic_fetch_sub(&job.unfinished, done);
    }
}

static void wait_for_job(int id, unsigned last) {
    for (int64_t deadline = now_ns() + SPIN_NS; id < threads && now_ns() < deadline;) {
        for (int i = 0; i < 64; i++, relax())
            if (atomic_load(&job.number) != last) return;
        sched_yield(); /* in case this thread shares a core with the caller */
    }
    pthread_mutex_lock(&lock);
    while (id >= threads) pthread_cond_wait(&resized, &lock);
    sleepers++;
    if (atomic_load(&job.number) == last) pthread_cond_wait(&wake, &lock);
    sleepers--;
    pthread_mutex_unlock(&lock);
}

static void *worker(void *argument) {
    for (int id = (int)(intptr_t)argument;;) {
        unsigned number = atomic_load(&job.number);
        if (id < threads) work_on_job(id);
        wait_for_job(id, number);
    }
    return NULL;
}

/* If the system refuses a thread, the job runs on those that exist. */
static void start_workers(void) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous); /* signals belong to Python's threads */
    for (pthread_t thread; workers + 1 < threads; workers++) {
        if (pthread_create(&thread, NULL, worker, (void *)(intptr_t)(workers + 1))) break;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static int run_job(oph_task task, void *closure, int64_t count, int64_t work) {
    if (count < 2 || work < SMALL_WORK || threads < 2 || atomic_flag_test_and_set(&busy))
        return run_range(task, closure, 0, count);
    if (workers + 1 < threads) start_workers();

    job.task = task, job.closure = closure, job.count = count, job.unit = 1 + (count >> 31);
    uint64_t units = (count + job.unit - 1) / job.unit, shares = threads;
    if (shares > MOST_SHARES) shares = MOST_SHARES;
    if (shares > units) shares = units;
    /* Releasing stores, which unlike sequential ones do not wait for each other. */
    atomic_store_explicit(&job.status, OPH_OK, memory_order_release);
    atomic_store_explicit(&job.share_count, shares, memory_order_release);
    atomic_store_explicit(&job.unfinished, units, memory_order_release);
    for (uint64_t i = 0; i < shares; i++) {
        uint64_t begin = (units * i + shares - 1) / shares;
        uint64_t end = (units * (i + 1) + shares - 1) / shares;
        atomic_store_explicit(&job.shares[i].units, end << 32 | begin, memory_order_release);
    }
    atomic_fetch_add(&job.number, 1);
    if (sleepers > 0) {
        pthread_mutex_lock(&lock);
        pthread_cond_broadcast(&wake);
        pthread_mutex_unlock(&lock);
    }
    work_on_job(0);
    for (unsigned spins = 1; atomic_load(&job.unfinished) > 0; spins++) {
        if (spins % 256) relax();
        else sched_yield();
    }
    int status = atomic_load(&job.status);
    atomic_flag_clear(&busy);
    return status;
}

/* A forked child has none of the workers, and perhaps half of another thread's job. */
static void reset_after_fork(void) {
    for (int i = 0; i < MOST_SHARES; i++) job.shares[i].units = 0;
    workers = 0;
    sleepers = 0;
    atomic_flag_clear(&busy);
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&wake, NULL);
    pthread_cond_init(&resized, NULL);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, reset_after_fork);
}

OPH_EXPORT void *oph_get_runner(void) { return (void *)run_job; }

OPH_EXPORT int oph_get_threads(void) { return threads; }

OPH_EXPORT void oph_set_threads(int count) {
    pthread_mutex_lock(&lock);
    threads = count;
    pthread_cond_broadcast(&resized);
    pthread_mutex_unlock(&lock);
}

/* The names are those of `ophost.build`. */
OPH_EXPORT int oph_cpu_runs(const char *variant) {
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
    int avx2 = HAS("avx2") && HAS("fma") && HAS("bmi2");
    int avx512 = avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
    if (!strcmp(variant, "avx2")) return avx2;
    if (!strcmp(variant, "avx512")) return avx512;
    if (!strcmp(variant, "avx512vnni")) return avx512 && HAS("avx512vnni");
#elif defined(__aarch64__) && defined(__linux__)
    if (!strcmp(variant, "dotprod")) return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__aarch64__) && defined(__APPLE__)
    if (!strcmp(variant, "dotprod")) return 1;
#endif
    return !strcmp(variant, "baseline");
}
