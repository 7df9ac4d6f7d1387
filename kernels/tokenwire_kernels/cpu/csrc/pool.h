/* A pool of threads that share out a job's pieces, and the scratch memory that its ops reuse.
 *
 * The caller works too, and waits for pieces, never for threads: a worker that is asleep or has lost
 * its core delays a job by the one piece that it holds, if any. */
#ifndef POOL_H
#define POOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { POOL_BUFFERS = 10 };

struct pool;

/* What a thread keeps between the pieces of one job. */
struct desk {
    void *scratch;
    int64_t memo; /* -1 at the start of a job; a piece may note here what it left in `scratch` */
};

typedef void piece_fn(const void *job, int64_t piece, struct desk *desk);

/* NULL, with errno set, if the threads could not be started. */
struct pool *pool_start(int threads);
void pool_stop(struct pool *pool);
int pool_threads(const struct pool *pool);

/* Everything below runs between these two. They keep other callers out, and give the caller the
 * workers' floating-point mode, so that it cannot matter which thread takes a piece. */
void pool_enter(struct pool *pool);
void pool_leave(struct pool *pool);

/* Calls `run` once for each piece. A thread takes neighbouring pieces in order while it can.
 * False if there was no memory for the scratch. */
bool pool_run(struct pool *pool, piece_fn *run, const void *job, int64_t pieces, size_t scratch_bytes);

/* One of POOL_BUFFERS buffers that all threads see, grown to `bytes` and holding anything; or NULL. */
void *pool_buffer(struct pool *pool, int index, size_t bytes);

#endif
