/* A few threads that help one other with the parts of a job, since one core cannot fill the memory
 * bus. They start when the work has become heavy, and sleep when it is no longer. */
#ifndef TBR_CREW_H
#define TBR_CREW_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { CREW_SIZE = 4 }; /* with the leader, who is member 0 */

typedef void crew_task(void *job, unsigned member, size_t start, size_t nbytes);

struct crew {
    pthread_mutex_t lock;
    pthread_cond_t roused;
    pthread_t helpers[CREW_SIZE - 1];
    unsigned helper_count, most_helpers;
    uint64_t demand, last_job_at, wasted, rests_until;

    crew_task *task;
    void *job;
    size_t nbytes, part_bytes;
    atomic_uint joined, awake;
    atomic_bool dismissed;
    _Alignas(64) atomic_uint unclaimed;
    atomic_uint unfinished;
};

void crew_init(struct crew *crew);
/* Returns when `task` has run on all of the bytes. */
void crew_run(struct crew *crew, crew_task *task, void *job, size_t nbytes);
void crew_dismiss(struct crew *crew);

#endif
