/* A pool of threads that share out a job's pieces, and the scratch memory that its ops reuse.
 *
 * The caller works too. It waits for the pieces to finish, not for every thread to check in, so a worker
 * that is asleep or descheduled delays a job only by the piece that it is running. */
#ifndef POOL_H
#define POOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { POOL_BUFFERS = 10 };

struct pool;

/* What a thread keeps between the pieces of one job. */
struct workspace {
    void *scratch;
    int64_t scratch_tag; /* -1 at the start of a job; a piece may note here what it left in `scratch` */
};

typedef void piece_fn(const void *job, int64_t piece, struct workspace *workspace);

/* NULL, with errno set, if the threads could not be started. */
struct pool *pool_start(int threads);
void pool_stop(struct pool *pool);
int pool_threads(const struct pool *pool);

/* Keeps a thread other than the caller, which is thread 0, on the processors whose bits are set. Returns an errno. */
int pool_bind(struct pool *pool, int thread, const void *mask, size_t mask_bytes);

/* Since the start: the jobs that were shared out, each of which ends in a barrier, and their time. */
struct pool_usage {
    int64_t jobs, nanoseconds;
};
struct pool_usage pool_usage(const struct pool *pool);

/* Call the functions below only between these two. They lock out other callers, and give the caller the
 * workers' floating-point mode, so that a piece has the same result on any thread. */
void pool_enter(struct pool *pool);
void pool_leave(struct pool *pool);

/* Calls `run` once for each piece. A thread takes neighbouring pieces in order while it can.
 * False if there was no memory for the scratch. */
bool pool_run(struct pool *pool, piece_fn *run, const void *job, int64_t pieces, size_t scratch_bytes);

/* One of POOL_BUFFERS buffers that all threads see, grown to `bytes` with unspecified contents; or NULL. */
void *pool_buffer(struct pool *pool, int index, size_t bytes);

#endif
