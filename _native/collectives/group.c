/* The life of a group, and which thread runs its collective: the caller's, or else its own. */
#include "group.h"

#include <errno.h>

#include "util/faults.h"

#define LONGEST_TURN (50 * MILLISECOND)
/* Up to this size a collective may run on an event loop. */
#define LIGHT_BYTES (128 * KIB)
/* Up to this size, and where cores are few, one thread moves the bytes faster than several. */
#define MIDDLE_BYTES (2 * MIB)
#define FEW_CORES 3

void group_fail(tbr_group *group, const struct neighbour *culprit, int outcome, int status)
{
    if (group->outcome > TBR_MISMATCHED)
        return;
    group->report.neighbour = culprit ? (int)(culprit - group->neighbours) : -1;
    group->report.status = status;
    if (outcome == TBR_HEARD_NOTICE) {
        group->report.notice = culprit->heard.text;
        group->report.notice_bytes = culprit->notice_receive.number;
    }
    group->outcome = outcome;
}

/* ---- Running. All of this holds the lock. ---- */

static uint64_t bytes_of(const struct tbr_schedule *schedule)
{
    return larger(schedule->source_bytes, schedule->out_bytes);
}

/* Goes on until the collective ends, the deadline has passed, or a poll with these flags finds
 * nothing. */
static int work(tbr_group *group, unsigned flags, uint64_t deadline)
{
    if (group->outcome != TBR_RUNNING) {
        schedule_end(group);
        return group->outcome;
    }
    uint64_t nbytes = bytes_of(group->run.schedule);
    bool is_heavy = nbytes > LIGHT_BYTES;
    bool drives_bulk = is_heavy && (nbytes <= MIDDLE_BYTES || group->has_few_cores);
    if (drives_bulk)
        tbr_queue_drive_bulk(group->queue, true);
    bool is_arriving = false;
    for (unsigned round = 1, goes_on = true; goes_on; round++) {
        uint64_t head = group->head;
        bool moved = schedule_advance(group, !is_arriving);
        if (group->outcome != TBR_RUNNING || group->is_stopping)
            break;
        bool waits = !moved && !is_arriving;
        if (waits)
            messages_poll(group, true, flags);
        else if (is_heavy)
            messages_poll(group, true, TBR_POLL_AGAIN);
        bool has_slept_in_vain = waits && (flags & TBR_POLL_SLEEP) && head == group->head;
        if (has_slept_in_vain && group->run.relayed < group->relay_count)
            messages_check_losses(group);
        is_arriving = is_heavy && !waits && head != group->head;
        goes_on = group->outcome == TBR_RUNNING && (!waits || head != group->head) &&
                  ((!is_heavy && round % 64) || os_now() < deadline);
    }
    if (group->has_output)
        messages_submit(group);
    if (drives_bulk)
        tbr_queue_drive_bulk(group->queue, false);
    if (group->is_stopping)
        group_fail(group, NULL, TBR_STOPPED, TBR_OK);
    if (group->outcome != TBR_RUNNING)
        schedule_end(group);
    return group->outcome;
}

static int work_and_sleep(tbr_group *group)
{
    return work(group, TBR_POLL_LAST | TBR_POLL_SLEEP, os_now() + LONGEST_TURN);
}

static void begin(tbr_group *group, const struct tbr_schedule *schedule, void *out,
                  const void *source)
{
    assert(!schedule || group->outcome != TBR_RUNNING);
    /* The group's thread may have left already, though the stop still waits for the lock. */
    if (group->is_stopping)
        group_fail(group, NULL, TBR_STOPPED, TBR_OK);
    if (schedule && group->outcome <= TBR_MISMATCHED)
        schedule_begin(group, schedule, out, source);
}

static bool has_done_its_part(const tbr_group *group)
{
    const struct run *run = &group->run;
    for (uint32_t at = run->relayed; at < group->relay_count; at++)
        if (group->relays[at].onward >= 0)
            return false;
    return run->told == group->neighbour_count && run->schedule->told_bytes;
}

bool tbr_group_begin(tbr_group *group, const struct tbr_schedule *schedule, void *out,
                     const void *source)
{
    os_lock(&group->lock);
    begin(group, schedule, out, source);
    if (group->outcome == TBR_RUNNING)
        schedule_advance(group, true);
    messages_submit(group);
    bool may_rest = group->outcome == TBR_RUNNING && has_done_its_part(group);
    pthread_mutex_unlock(&group->lock);
    return may_rest;
}

int tbr_group_run(tbr_group *group, const struct tbr_schedule *schedule, void *out,
                  const void *source)
{
    os_lock(&group->lock);
    begin(group, schedule, out, source);
    int outcome = work_and_sleep(group);
    pthread_mutex_unlock(&group->lock);
    return outcome;
}

static void *serve(void *argument)
{
    tbr_group *group = argument;
    os_lock(&group->lock);
    while (group->is_in_background || !group->is_stopping) {
        if (!group->is_in_background) {
            pthread_cond_wait(&group->has_work, &group->lock);
        } else if (work_and_sleep(group) != TBR_RUNNING) {
            group->is_in_background = false;
            os_event_signal(group->outcome_fd);
        }
    }
    pthread_mutex_unlock(&group->lock);
    return NULL;
}

int tbr_group_start(tbr_group *group, const struct tbr_schedule *schedule, void *out,
                    const void *source)
{
    os_lock(&group->lock);
    begin(group, schedule, out, source);
    if (group->outcome != TBR_RUNNING || bytes_of(group->run.schedule) <= LIGHT_BYTES)
        work(group, 0, 0);
    if (group->outcome == TBR_RUNNING && !group->has_thread &&
        !(group->has_thread = os_thread_start(&group->thread, serve, group))) {
        group_fail(group, NULL, TBR_FAILED, TBR_NO_MEMORY);
        schedule_end(group);
    }
    int outcome = group->outcome;
    group->is_in_background = outcome == TBR_RUNNING;
    pthread_mutex_unlock(&group->lock);
    if (outcome == TBR_RUNNING)
        pthread_cond_signal(&group->has_work);
    return outcome;
}

int tbr_group_fd(tbr_group *group)
{
    return group->outcome_fd;
}

/* An outcome is set a moment before the arrays are let go, so the lock is waited for. */
int tbr_group_outcome(tbr_group *group)
{
    os_event_clear(group->outcome_fd);
    if (group->outcome == TBR_RUNNING)
        return TBR_RUNNING;
    os_lock(&group->lock);
    int outcome = group->outcome;
    pthread_mutex_unlock(&group->lock);
    return outcome;
}

/* ---- Making and ending ---- */

static bool stop(tbr_group *group, bool sends_too)
{
    group->is_stopping = true;
    tbr_queue_wake(group->queue);
    os_lock(&group->lock);
    group_fail(group, NULL, TBR_STOPPED, TBR_OK);
    schedule_end(group);
    bool is_settled = messages_stop(group, sends_too);
    pthread_cond_signal(&group->has_work);
    pthread_mutex_unlock(&group->lock);
    return is_settled;
}

bool tbr_group_stop(tbr_group *group)
{
    return stop(group, false);
}

void tbr_group_free(tbr_group *group)
{
    if (group->queue) {
        stop(group, true);
        if (group->has_thread)
            pthread_join(group->thread, NULL);
        tbr_queue_free(group->queue);
        messages_close(group);
    }
    pthread_mutex_destroy(&group->lock);
    pthread_cond_destroy(&group->has_work);
    os_close(group->outcome_fd);
    void *owned[] = {group->neighbours, group->relays,  group->connections,
                     group->labels,     group->scratch, group->told};
    for (size_t at = 0; at < sizeof owned / sizeof *owned; at++)
        free(owned[at]);
    free(group);
}

tbr_group *tbr_group_new(tbr_engine *engine, uint32_t rank, uint32_t size,
                         const struct tbr_neighbour *neighbours, uint32_t neighbour_count,
                         const struct tbr_relay *relays, uint32_t relay_count)
{
    tbr_group *group = calloc(1, sizeof *group);
    if (!group)
        return NULL;
    pthread_mutex_init(&group->lock, NULL);
    pthread_cond_init(&group->has_work, NULL);
    if ((group->outcome_fd = os_event_new()) < 0 ||
        !(group->neighbours = calloc(neighbour_count + 1, sizeof *group->neighbours)) ||
        !(group->connections = calloc(neighbour_count + 1, sizeof *group->connections)) ||
        !(group->relays = calloc(relay_count + 1, sizeof *relays)) ||
        !(group->labels = calloc(size, TBR_LABEL_BYTES)) ||
        !(group->queue = tbr_queue_new(engine))) {
        int error = errno;
        tbr_group_free(group);
        errno = error;
        return NULL;
    }
    faults_install();
    group->rank = rank;
    group->size = size;
    group->neighbour_count = neighbour_count;
    group->relay_count = relay_count;
    group->has_few_cores = os_core_count() <= FEW_CORES;
    group->report.labels = group->labels;
    group->report.awaited = -1;
    for (uint32_t at = 0; at < neighbour_count; at++) {
        group->neighbours[at].group = group;
        group->neighbours[at].route = neighbours[at];
        group->connections[at] = neighbours[at].connection;
    }
    for (uint32_t at = 0; at < relay_count; at++)
        group->relays[at] = relays[at];
    return group;
}

const struct tbr_group_report *tbr_group_report(tbr_group *group)
{
    return &group->report;
}
