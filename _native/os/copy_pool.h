/* A few threads that help one other with the parts of a job, since one core cannot fill the memory
 * bus. They start when the work has become heavy, and sleep when it is no longer. */
#ifndef TBR_COPY_POOL_H
#define TBR_COPY_POOL_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { COPY_POOL_SIZE = 4 }; /* with the leader, who is member 0 */

typedef void copy_task(void *job, unsigned member, size_t start, size_t nbytes);

struct copy_pool {
    pthread_mutex_t lock;
    pthread_cond_t roused;
    pthread_t helpers[COPY_POOL_SIZE - 1];
    unsigned helper_count, most_helpers;
    uint64_t demand, last_job_at, wasted, rests_until;

    copy_task *task;
    void *job;
    size_t nbytes, part_bytes;
    atomic_uint joined, awake;
    atomic_bool dismissed;
    _Alignas(64) atomic_uint unclaimed;
    atomic_uint unfinished;
};

void copy_pool_init(struct copy_pool *pool);
/* Returns when `task` has run on all of the bytes. */
void copy_pool_run(struct copy_pool *pool, copy_task *task, void *job, size_t nbytes);
void copy_pool_destroy(struct copy_pool *pool);

#endif
