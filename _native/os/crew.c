#include "crew.h"

#include "core/numbers.h"
#include "os.h"

#define LEAST_PART (16 * KIB)
/* Helpers are woken for this much work, with no pause longer than they would stay awake. */
#define WORTH_WAKING (384 * KIB)
#define WAKEFUL (60 * MICROSECOND)
#define MOST_WASTED (4 * MIB)
#define REST (5 * MILLISECOND)

void crew_init(struct crew *crew)
{
    *crew = (struct crew){.most_helpers = (unsigned)smaller(os_core_count(), CREW_SIZE) - 1};
    pthread_mutex_init(&crew->lock, NULL);
    pthread_cond_init(&crew->roused, NULL);
}

/* The job cannot change while one of its parts is claimed and unfinished. */
static bool do_one_part(struct crew *crew, unsigned member)
{
    unsigned unclaimed = crew->unclaimed;
    while (unclaimed &&
           !atomic_compare_exchange_weak(&crew->unclaimed, &unclaimed, unclaimed - 1)) {
    }
    if (!unclaimed)
        return false;
    size_t start = (unclaimed - 1) * crew->part_bytes;
    crew->task(crew->job, member, start, smaller(crew->part_bytes, crew->nbytes - start));
    crew->unfinished--;
    return true;
}

static void *help(void *argument)
{
    struct crew *crew = argument;
    unsigned member = ++crew->joined;
    while (!crew->dismissed) {
        crew->awake++;
        for (uint64_t worked_at = os_now(); os_now() - worked_at < WAKEFUL;)
            if (do_one_part(crew, member))
                worked_at = os_now();
            else
                os_pause(worked_at);
        crew->awake--;
        pthread_mutex_lock(&crew->lock);
        if (!crew->dismissed)
            pthread_cond_wait(&crew->roused, &crew->lock);
        pthread_mutex_unlock(&crew->lock);
    }
    return NULL;
}

/* A helper that misses this is only missed until the next time. */
static void rouse(struct crew *crew)
{
    while (crew->helper_count < crew->most_helpers)
        if (os_thread_start(&crew->helpers[crew->helper_count], help, crew))
            crew->helper_count++;
        else
            crew->most_helpers = crew->helper_count;
    pthread_cond_broadcast(&crew->roused);
}

/* Where other work has the cores, helpers come late or are stopped halfway, and only cost. */
static void judge(struct crew *crew, bool has_helped, size_t nbytes)
{
    crew->wasted =
        has_helped ? crew->wasted - smaller(crew->wasted, nbytes / 2) : crew->wasted + nbytes;
    if (crew->wasted >= MOST_WASTED) {
        crew->wasted = MOST_WASTED / 2;
        crew->rests_until = os_now() + REST;
    }
}

void crew_run(struct crew *crew, crew_task *task, void *job, size_t nbytes)
{
    uint64_t began = os_now();
    if (began < crew->rests_until) {
        task(job, 0, 0, nbytes);
        return;
    }
    crew->demand = nbytes + (began - crew->last_job_at < WAKEFUL ? crew->demand : 0);
    bool rouses = crew->demand >= WORTH_WAKING && crew->awake < crew->most_helpers;
    if (rouses) {
        crew->demand = 0;
        rouse(crew);
    }
    if (nbytes < 2 * LEAST_PART || !(rouses || crew->awake)) {
        task(job, 0, 0, nbytes);
    } else {
        /* Large jobs have more parts than members, so that one who comes late costs little. */
        size_t parts = (crew->helper_count + 1) * (nbytes >= WORTH_WAKING ? 4 : 1);
        crew->task = task;
        crew->job = job;
        crew->nbytes = nbytes;
        crew->part_bytes = (nbytes / parts + LEAST_PART - 1) / LEAST_PART * LEAST_PART;
        crew->unfinished = (unsigned)((nbytes + crew->part_bytes - 1) / crew->part_bytes);
        crew->unclaimed = crew->unfinished;
        size_t own_bytes = 0;
        while (do_one_part(crew, 0))
            own_bytes += crew->part_bytes;
        uint64_t own_end = os_now();
        while (crew->unfinished)
            os_pause(own_end);
        judge(crew, own_bytes < nbytes && os_now() - own_end < own_end - began, nbytes);
    }
    crew->last_job_at = os_now();
}

void crew_dismiss(struct crew *crew)
{
    pthread_mutex_lock(&crew->lock);
    crew->dismissed = true;
    pthread_cond_broadcast(&crew->roused);
    pthread_mutex_unlock(&crew->lock);
    while (crew->helper_count)
        pthread_join(crew->helpers[--crew->helper_count], NULL);
    pthread_cond_destroy(&crew->roused);
    pthread_mutex_destroy(&crew->lock);
}
