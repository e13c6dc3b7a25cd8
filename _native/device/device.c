/* The life of a device, its lock, and the reasons that it gives for refusing a call. */
#include "device.h"

#include <time.h>

#define FAREWELL_PATIENCE SECOND

static _Thread_local const char *why = "";

const char *tbr_why(void)
{
    return why;
}

int refuse(int error, const char *reason)
{
    why = reason;
    return error;
}

void *refuse_new(int error, const char *reason)
{
    errno = refuse(error, reason);
    return NULL;
}

void device_lock(tbr_device *device)
{
    if (!pthread_mutex_trylock(&device->lock))
        return;
    device->contenders++;
    os_lock(&device->lock);
    device->contenders--;
}

void device_unlock(tbr_device *device)
{
    device_advance(device);
    pthread_mutex_unlock(&device->lock);
}

tbr_device *tbr_device_new(tbr_engine *engine)
{
    tbr_device *device = calloc(1, sizeof *device);
    if (!device)
        return refuse_new(ENOMEM, "out of memory");
    device->engine = engine;
    pthread_mutex_init(&device->lock, NULL);
    struct list *lists[] = {
        &device->peers,        &device->qps,      &device->cqs,       &device->pds,  &device->timed,
        &device->event_queues, &device->runnable, &device->mailboxes, &device->srqs, &device->ahs,
        &device->outboxes,     &device->crowded,  &device->replying};
    for (size_t at = 0; at < sizeof lists / sizeof *lists; at++)
        list_init(lists[at]);
    for (size_t at = 0; at < sizeof device->secret / sizeof *device->secret; at++)
        device->secret[at] = os_random();
    device->numbers.seed = device->generations.seed = device->regions.seed = os_random();
    device->last_loan = os_random();
    /* An engine may have several devices in its time, and their domains must differ. */
    device->last_domain = (uint32_t)os_random();
    device->kick_fd = os_event_new();
    device->has_thread = device->kick_fd >= 0 && (device->queue = tbr_queue_new(engine)) &&
                         os_thread_start(&device->thread, device_serve, device);
    if (device->has_thread)
        return device;
    int error = errno;
    tbr_device_free(device);
    return refuse_new(error, "no descriptor or thread is left for the device; raise `ulimit -n`");
}

static bool has_unsent(tbr_device *device)
{
    bool has_any = false;
    FOR_EACH (struct peer, peer, &device->peers, node)
        has_any |= (peer->controls_pending || peer->datagrams_pending) && !peer->is_lost;
    return has_any;
}

/* Waits briefly for our acks, which peers' sends need, and for datagrams that we reported sent. */
static void say_farewell(tbr_device *device)
{
    uint64_t began = os_now();
    while (has_unsent(device) && os_now() - began < FAREWELL_PATIENCE)
        if (!device_reap(device, TBR_POLL_LAST))
            nanosleep(&(struct timespec){.tv_nsec = 100 * MICROSECOND}, NULL);
}

/* Says goodbye at exit. The lock has a timeout, since a signal's handler may exit holding it. */
void tbr_device_farewell(tbr_device *device)
{
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += (time_t)(FAREWELL_PATIENCE / SECOND);
    device->contenders++;
    bool is_locked = !pthread_mutex_timedlock(&device->lock, &deadline);
    device->contenders--;
    if (!is_locked)
        return;
    FOR_EACH (tbr_qp, qp, &device->qps, node)
        qp_reset(qp);
    say_farewell(device);
    FOR_EACH (struct peer, peer, &device->peers, node)
        peer_abort(peer, TBR_ABORTED);
    device_unlock(device);
}

void tbr_device_close(tbr_device *device)
{
    device_lock(device);
    bool joins = device->has_thread;
    device->has_thread = false;
    device->is_stopping = true;
    device_unlock(device);
    if (joins) {
        os_event_signal(device->kick_fd);
        pthread_join(device->thread, NULL);
    }
    device_lock(device);
    if (device->queue) {
        FOR_EACH (tbr_qp, qp, &device->qps, node)
            qp_fail(qp, TBR_WC_SUCCESS);
        mailboxes_close(device);
        say_farewell(device);
        FOR_EACH (struct peer, peer, &device->peers, node)
            peer_free(peer);
        datagrams_drop_all(device);
        for (size_t at = 0; at < device->regions.capacity; at++) {
            const struct mr *mr = device->regions.entries[at].value;
            if (mr)
                tbr_unregister(device->engine, engines_key(mr->pd, mr->key));
        }
        tbr_queue_free(device->queue);
        device->queue = NULL;
    }
    device->is_closed = true;
    device_unlock(device);
}

void tbr_device_free(tbr_device *device)
{
    tbr_device_close(device);
    FOR_EACH (tbr_qp, qp, &device->qps, node)
        tbr_qp_free(qp);
    FOR_EACH (tbr_srq, srq, &device->srqs, node)
        tbr_srq_free(srq);
    FOR_EACH (tbr_ah, ah, &device->ahs, node)
        tbr_ah_free(ah);
    FOR_EACH (tbr_cq, cq, &device->cqs, node)
        tbr_cq_free(cq);
    FOR_EACH (tbr_events, events, &device->event_queues, node)
        tbr_events_free(events);
    table_clear(&device->regions, free);
    FOR_EACH (tbr_pd, pd, &device->pds, node)
        free(pd);
    table_clear(&device->numbers, free);
    table_clear(&device->generations, free);
    os_close(device->kick_fd);
    pthread_mutex_destroy(&device->lock);
    free(device);
}
