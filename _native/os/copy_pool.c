#include "copy_pool.h"

#include "os.h"
#include "spin.h"
#include "util/numbers.h"

#define LEAST_PART (16 * KIB)
/* Helpers are woken for this much work, with no pause longer than they would stay awake. */
#define WORTH_WAKING (384 * KIB)
#define WAKEFUL (60 * MICROSECOND)
#define MOST_WASTED (4 * MIB)
#define REST (5 * MILLISECOND)

void copy_pool_init(struct copy_pool *pool)
{
    *pool =
        (struct copy_pool){.most_helpers = (unsigned)smaller(os_core_count(), COPY_POOL_SIZE) - 1};
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->roused, NULL);
}

/* The job cannot change while one of its parts is claimed and unfinished. */
static bool do_one_part(struct copy_pool *pool, unsigned member)
{
    unsigned unclaimed = pool->unclaimed;
    while (unclaimed &&
           !atomic_compare_exchange_weak(&pool->unclaimed, &unclaimed, unclaimed - 1)) {
    }
    if (!unclaimed)
        return false;
    size_t start = (unclaimed - 1) * pool->part_bytes;
    pool->task(pool->job, member, start, smaller(pool->part_bytes, pool->nbytes - start));
    pool->unfinished--;
    return true;
}

static void *help(void *argument)
{
    struct copy_pool *pool = argument;
    unsigned member = ++pool->joined;
    while (!pool->dismissed) {
        pool->awake++;
        for (uint64_t worked_at = os_now(); os_now() - worked_at < WAKEFUL;)
            if (do_one_part(pool, member))
                worked_at = os_now();
            else
                spin_pause(worked_at);
        pool->awake--;
        pthread_mutex_lock(&pool->lock);
        if (!pool->dismissed)
            pthread_cond_wait(&pool->roused, &pool->lock);
        pthread_mutex_unlock(&pool->lock);
    }
    return NULL;
}

/* A helper that misses this is only missed until the next time. */
static void rouse(struct copy_pool *pool)
{
    while (pool->helper_count < pool->most_helpers)
        if (os_thread_start(&pool->helpers[pool->helper_count], help, pool))
            pool->helper_count++;
        else
            pool->most_helpers = pool->helper_count;
    pthread_cond_broadcast(&pool->roused);
}

/* Where other work has the cores, helpers come late or are stopped halfway, and only cost. */
static void judge(struct copy_pool *pool, bool has_helped, size_t nbytes)
{
    pool->wasted =
        has_helped ? pool->wasted - smaller(pool->wasted, nbytes / 2) : pool->wasted + nbytes;
    if (pool->wasted >= MOST_WASTED) {
        pool->wasted = MOST_WASTED / 2;
        pool->rests_until = os_now() + REST;
    }
}

void copy_pool_run(struct copy_pool *pool, copy_task *task, void *job, size_t nbytes)
{
    uint64_t began = os_now();
    if (began < pool->rests_until) {
        task(job, 0, 0, nbytes);
        return;
    }
    pool->demand = nbytes + (began - pool->last_job_at < WAKEFUL ? pool->demand : 0);
    bool rouses = pool->demand >= WORTH_WAKING && pool->awake < pool->most_helpers;
    if (rouses) {
        pool->demand = 0;
        rouse(pool);
    }
    if (nbytes < 2 * LEAST_PART || !(rouses || pool->awake)) {
        task(job, 0, 0, nbytes);
    } else {
        /* Large jobs have more parts than members, so that one who comes late costs little. */
        size_t parts = (pool->helper_count + 1) * (nbytes >= WORTH_WAKING ? 4 : 1);
        pool->task = task;
        pool->job = job;
        pool->nbytes = nbytes;
        pool->part_bytes = (nbytes / parts + LEAST_PART - 1) / LEAST_PART * LEAST_PART;
        pool->unfinished = (unsigned)((nbytes + pool->part_bytes - 1) / pool->part_bytes);
        pool->unclaimed = pool->unfinished;
        size_t own_bytes = 0;
        while (do_one_part(pool, 0))
            own_bytes += pool->part_bytes;
        uint64_t own_end = os_now();
        while (pool->unfinished)
            spin_pause(own_end);
        judge(pool, own_bytes < nbytes && os_now() - own_end < own_end - began, nbytes);
    }
    pool->last_job_at = os_now();
}

void copy_pool_destroy(struct copy_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    pool->dismissed = true;
    pthread_cond_broadcast(&pool->roused);
    pthread_mutex_unlock(&pool->lock);
    while (pool->helper_count)
        pthread_join(pool->helpers[--pool->helper_count], NULL);
    pthread_cond_destroy(&pool->roused);
    pthread_mutex_destroy(&pool->lock);
}
