#define _GNU_SOURCE
#include "pool.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

enum {
    LINE = 128,       /* two cache lines, since processors fetch them in pairs */
    SPIN_NS = 100000, /* covers the gaps within a step, and leaves the core to others between steps */
    NEIGHBOURS = 8,   /* whose shares a worker helps with; they are mostly on its own NUMA node */
};

struct buffer {
    void *data;
    size_t size;
};

/* A count that threads can wait on. */
struct event {
    _Alignas(LINE) atomic_uint count;
    atomic_bool has_sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
};

struct worker {
    _Alignas(LINE) _Atomic uint64_t share; /* the next piece of its share, and above bit 32 the share's end */
    _Alignas(LINE) struct workspace workspace;
    unsigned workspace_job;
    _Alignas(LINE) struct buffer scratch; /* apart, since the caller reads every worker's before each job */
    struct pool *pool;
    pthread_t thread;
};

struct pool {
    struct event started, finished;
    _Alignas(LINE) _Atomic int64_t unfinished;
    /* The job. A thread reads it only once it holds a piece, and the job cannot end until then. */
    _Alignas(LINE) piece_fn *run;
    const void *job;
    unsigned job_number;

    int threads, running;
    atomic_bool stopping;
    pid_t process;
    pthread_mutex_t entry;
    uint64_t callers_mode;
    struct pool_usage usage;
    struct buffer buffers[POOL_BUFFERS];
    struct worker workers[]; /* the caller is worker 0 */
};

/* Rounding to nearest, with subnormal numbers taken as zero: they cost a hundred cycles each, and
 * padding rows and unused cache may be full of them. */
#if defined(__x86_64__)
static const uint64_t FLOAT_MODE = 0x9FC0;
static uint64_t swap_float_mode(uint64_t mode) {
    uint64_t old = _mm_getcsr();
    _mm_setcsr((unsigned)mode);
    return old;
}
static void relax(void) { _mm_pause(); }
#elif defined(__aarch64__)
static const uint64_t FLOAT_MODE = 1 << 24;
static uint64_t swap_float_mode(uint64_t mode) {
    uint64_t old;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(old) : "r"(mode) : "memory");
    return old;
}
static void relax(void) { __asm__ volatile("isb"); }
#else
static const uint64_t FLOAT_MODE = 0;
static uint64_t swap_float_mode(uint64_t mode) { return mode; }
static void relax(void) {}
#endif

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static void event_init(struct event *event) {
    pthread_mutex_init(&event->mutex, NULL);
    pthread_cond_init(&event->changed, NULL);
}

static void event_destroy(struct event *event) {
    pthread_mutex_destroy(&event->mutex);
    pthread_cond_destroy(&event->changed);
}

static void event_post(struct event *event) {
    event->count++;
    if (event->has_sleepers) {
        pthread_mutex_lock(&event->mutex);
        event->has_sleepers = false;
        pthread_mutex_unlock(&event->mutex);
        pthread_cond_broadcast(&event->changed);
    }
}

/* A worker yields as it spins: on a shared core, it is better descheduled now than in the middle of a piece.
 * The caller never yields, because the step cannot go on without it. */
static void event_wait(struct event *event, unsigned seen, bool yield) {
    for (int64_t deadline = 0;;) {
        for (int spin = 0; spin < 64; spin++) {
            if (event->count != seen) return;
            relax();
        }
        if (!deadline) deadline = now_ns() + SPIN_NS;
        if (now_ns() > deadline) break;
        if (yield) sched_yield();
    }
    pthread_mutex_lock(&event->mutex);
    for (event->has_sleepers = true; event->count == seen; event->has_sleepers = true)
        pthread_cond_wait(&event->changed, &event->mutex);
    pthread_mutex_unlock(&event->mutex);
}

static bool reserve(struct buffer *buffer, size_t bytes) {
    if (buffer->data && bytes <= buffer->size) return true;
    size_t size = (bytes + bytes / 4 + LINE) / LINE * LINE;
    free(buffer->data);
    buffer->data = aligned_alloc(LINE, size);
    buffer->size = size;
    return buffer->data != NULL;
}

static int64_t claim(struct worker *owner) {
    uint64_t share = owner->share;
    while ((uint32_t)share < share >> 32)
        if (atomic_compare_exchange_weak(&owner->share, &share, share + 1)) return (uint32_t)share;
    return -1;
}

/* Runs its own share, then what is left of the next ones, up to `shares` in all. True if that ended the job. */
static bool work(struct pool *pool, struct worker *self, int shares) {
    for (int turn = 0; turn < shares && turn < pool->threads; turn++) {
        struct worker *owner = &pool->workers[(self - pool->workers + turn) % pool->threads];
        int64_t done = 0;
        for (int64_t piece; (piece = claim(owner)) >= 0; done++) {
            if (self->workspace_job != pool->job_number) {
                self->workspace_job = pool->job_number;
                self->workspace = (struct workspace){self->scratch.data, -1};
            }
            pool->run(pool->job, piece, &self->workspace);
        }
        if (done && atomic_fetch_sub(&pool->unfinished, done) == done) return true;
        if (!pool->unfinished) break;
    }
    return false;
}

static void *serve(void *argument) {
    struct worker *self = argument;
    struct pool *pool = self->pool;
    swap_float_mode(FLOAT_MODE);
#if defined(__linux__)
    pthread_setname_np(pthread_self(), "cpu-kernels");
#endif
    for (;;) {
        unsigned seen = pool->started.count;
        if (pool->stopping) return NULL;
        if (work(pool, self, 1 + NEIGHBOURS)) event_post(&pool->finished);
        event_wait(&pool->started, seen, true);
    }
}

bool pool_run(struct pool *pool, piece_fn *run, const void *job, int64_t pieces, size_t scratch_bytes) {
    int threads = pieces > 1 ? pool->running : 1;
    for (int index = 0; index < threads; index++)
        if (!reserve(&pool->workers[index].scratch, scratch_bytes)) return false;
    if (threads == 1) {
        struct workspace workspace = {pool->workers[0].scratch.data, -1};
        for (int64_t piece = 0; piece < pieces; piece++) run(job, piece, &workspace);
        return true;
    }

    const int64_t start = now_ns();
    unsigned seen = pool->finished.count;
    pool->run = run;
    pool->job = job;
    pool->job_number++;
    atomic_store_explicit(&pool->unfinished, pieces, memory_order_relaxed);
    for (int index = 0; index < threads; index++) {
        uint64_t first = (pieces * index + threads - 1) / threads, end = (pieces * (index + 1) + threads - 1) / threads;
        atomic_store_explicit(&pool->workers[index].share, end << 32 | first, memory_order_release);
    }
    event_post(&pool->started);
    if (!work(pool, &pool->workers[0], threads)) event_wait(&pool->finished, seen, false);
    pool->usage.jobs++;
    pool->usage.nanoseconds += now_ns() - start;
    return true;
}

void *pool_buffer(struct pool *pool, int index, size_t bytes) {
    return reserve(&pool->buffers[index], bytes) ? pool->buffers[index].data : NULL;
}

int pool_threads(const struct pool *pool) { return pool->running; }

struct pool_usage pool_usage(const struct pool *pool) {
    return pool->usage;
}

int pool_bind(struct pool *pool, int thread, const void *mask, size_t mask_bytes) {
    if (thread < 1 || thread >= pool->running) return EINVAL;
#if defined(__linux__)
    return pthread_setaffinity_np(pool->workers[thread].thread, mask_bytes, mask);
#else
    return ENOSYS;
#endif
}

void pool_enter(struct pool *pool) {
    pthread_mutex_lock(&pool->entry);
    if (getpid() != pool->process) pool->running = 1; /* a forked child has no workers */
    pool->callers_mode = swap_float_mode(FLOAT_MODE);
}

void pool_leave(struct pool *pool) {
    swap_float_mode(pool->callers_mode);
    pthread_mutex_unlock(&pool->entry);
}

struct pool *pool_start(int threads) {
    size_t size = sizeof(struct pool) + threads * sizeof(struct worker);
    struct pool *pool = aligned_alloc(LINE, size);
    if (!pool) return NULL;
    memset(pool, 0, size);
    pool->threads = threads;
    pool->running = 1;
    pool->process = getpid();
    pthread_mutex_init(&pool->entry, NULL);
    event_init(&pool->started);
    event_init(&pool->finished);

    sigset_t all, before; /* signals are for Python's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = 0;
    while (pool->running < threads && !error) {
        struct worker *worker = &pool->workers[pool->running];
        worker->pool = pool;
        error = pthread_create(&worker->thread, NULL, serve, worker);
        pool->running += !error;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error) return pool;
    pool_stop(pool);
    errno = error;
    return NULL;
}

void pool_stop(struct pool *pool) {
    if (getpid() == pool->process) {
        pool->stopping = true;
        event_post(&pool->started);
        for (int index = 1; index < pool->running; index++) pthread_join(pool->workers[index].thread, NULL);
        event_destroy(&pool->started);
        event_destroy(&pool->finished);
        pthread_mutex_destroy(&pool->entry);
    }
    for (int index = 0; index < pool->threads; index++) free(pool->workers[index].scratch.data);
    for (int index = 0; index < POOL_BUFFERS; index++) free(pool->buffers[index].data);
    free(pool);
}
