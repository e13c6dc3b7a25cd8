/* Queues of events: completion channels, and a context's asynchronous events. */
#include <unistd.h>

#include "device.h"

struct pending {
    struct list node;
    struct tbr_event event;
};

tbr_events *tbr_events_new(tbr_device *device, void (*on_take)(const struct tbr_event *event))
{
    tbr_events *events = calloc(1, sizeof *events);
    int fd = events ? os_counter_new() : -1;
    if (fd < 0) {
        int error = errno;
        free(events);
        return refuse_new(error, "no descriptor is left for events; raise `ulimit -n`");
    }
    events->device = device;
    events->fd = fd;
    events->on_take = on_take;
    list_init(&events->pending);
    device_lock(device);
    list_append(&device->event_queues, &events->node);
    device_unlock(device);
    return events;
}

int tbr_events_free(tbr_events *events)
{
    device_lock(events->device);
    bool is_used = events->users;
    if (!is_used)
        list_remove(&events->node);
    device_unlock(events->device);
    if (is_used)
        return refuse(EBUSY, "a queue still uses it; destroy that first");
    os_close(events->fd);
    free(events);
    return 0;
}

void tbr_events_shut(tbr_events *events)
{
    device_lock(events->device);
    FOR_EACH (tbr_qp, qp, &events->device->qps, node)
        if (qp->alarms == events)
            qp_reset(qp);
    os_close(atomic_exchange(&events->fd, -1));
    device_unlock(events->device);
}

int tbr_events_fd(tbr_events *events)
{
    return events->fd;
}

int tbr_events_take(tbr_events *events, struct tbr_event *event)
{
    struct pending *pending = NULL;
    /* A dropped event may have left its count to a taker that had read it already. */
    while (!pending) {
        if (read(events->fd, &(uint64_t){0}, sizeof(uint64_t)) < 0)
            return refuse(errno, "no event has come");
        device_lock(events->device);
        if ((pending = LIST_FIRST(&events->pending, struct pending, node)))
            list_remove(&pending->node);
        if (pending && events->on_take)
            events->on_take(&pending->event);
        device_unlock(events->device);
    }
    *event = pending->event;
    free(pending);
    return 0;
}

void events_raise(tbr_events *events, int type, uint64_t tag)
{
    struct pending *pending = events ? malloc(sizeof *pending) : NULL;
    if (!pending)
        return;
    pending->event = (struct tbr_event){type, tag};
    list_append(&events->pending, &pending->node);
    os_event_signal(events->fd);
}

void events_join(tbr_events *events)
{
    if (events)
        events->users++;
}

void events_leave(tbr_events *events, uint64_t tag)
{
    assert(!events || events->users);
    if (!events)
        return;
    events->users--;
    FOR_EACH (struct pending, pending, &events->pending, node) {
        if (pending->event.tag == tag) {
            list_remove(&pending->node);
            free(pending);
            os_counter_lower(events->fd);
        }
    }
}
