/* Who runs the device: whoever polls a completion queue, and when nobody does, its own thread. */
#include <poll.h>
#include <time.h>

#include "device.h"

/* A caller that has polled this recently will poll again, so the thread only looks in at times. */
#define RECENTLY (100 * MICROSECOND)
#define LOOK_IN (1 * MILLISECOND)
/* A caller that stops polling (a lapse) keeps the peers' writes waiting until then. If that is its
 * habit, and it was not merely preempted, it loses the rails for a while. */
#define NO_DRIVING_FOR (200 * MILLISECOND)
#define LAPSES_IN_A_HABIT 4
#define BETWEEN_LAPSES (3 * LOOK_IN)
/* Mailboxes are polled without a pause while letters flow, and else at this interval. */
#define MAILBOX_SPIN (200 * MICROSECOND)
#define MAILBOX_NAP (10 * MICROSECOND)
#define MOST_DRIVEN_PEERS 4
#define MOST_ROUNDS 64

struct tbr_request *device_request(tbr_device *device, tbr_connection *connection, uint8_t opcode,
                                   uint16_t channel, uint64_t user_data)
{
    struct tbr_request *request;
    while (!(request = tbr_next_request(device->queue)))
        device_submit(device);
    request->connection = connection;
    request->opcode = opcode;
    request->channel = channel;
    request->user_data = user_data;
    device->has_unsubmitted = true;
    device->has_output |= opcode != TBR_RECEIVE;
    return request;
}

void device_submit(tbr_device *device)
{
    if (!device->has_unsubmitted)
        return;
    device->has_unsubmitted = device->has_output = false;
    /* Nobody knows which requests were dropped. */
    if (!tbr_submit(device->queue))
        FOR_EACH (struct peer, peer, &device->peers, node)
            peer_abort(peer, TBR_NO_MEMORY);
}

void device_advance(tbr_device *device)
{
    assert(pthread_mutex_trylock(&device->lock) == EBUSY);
    if (device->holds_datagrams) {
        device->holds_datagrams = false;
        FOR_EACH (struct peer, peer, &device->peers, node)
            qp_channel_advance(peer->datagrams);
    }
    tbr_qp *qp;
    while ((qp = LIST_FIRST(&device->replying, tbr_qp, replying_node))) {
        list_remove(&qp->replying_node);
        qp_schedule(qp);
    }
    while ((qp = LIST_FIRST(&device->runnable, tbr_qp, runnable_node))) {
        list_remove(&qp->runnable_node);
        if (qp->is_doomed && is_active(qp)) {
            qp_alarm_for(qp, TBR_WC_GENERAL_ERR);
            qp_fail(qp, TBR_WC_SUCCESS);
        }
        if (qp->channel)
            qp_channel_advance(qp->channel);
        requester_advance(qp);
        if (!responder_acknowledge_if_due(qp)) {
            list_append_once(&device->replying, &qp->replying_node);
            device_wake_by(device, qp->responder.served_at + 2 * LOOK_IN);
        }
    }
    if (device->has_output || !device->has_lease)
        device_submit(device);
    else if (device->has_unsubmitted)
        device_wake_by(device, device->polled_at + 2 * LOOK_IN);
}

static void dispatch(tbr_device *device, const struct tbr_completion *completion)
{
    uint64_t data = completion->user_data;
    uint32_t generation = (uint32_t)(data >> 32);
    if (generation < FIRST_GENERATION) {
        void *pointer = (void *)(uintptr_t)(data & ~(uint64_t)TAG_CHANNEL);
        if (data & TAG_CHANNEL)
            peer_take_arrival(pointer, completion->status, completion->value);
        else
            peer_take_message_back(pointer);
        return;
    }
    tbr_qp *qp = device->recent_qp;
    if ((!qp || qp->generation != generation) &&
        !(qp = device->recent_qp = table_find(&device->generations, generation)))
        return;
    if ((uint32_t)data == FETCH)
        responder_take_completion(qp, completion->status);
    else
        requester_take_completion(qp, (uint32_t)data, completion->status, completion->value);
    qp_schedule(qp);
}

/* These three return whether anything had completed. */
static bool reap(tbr_device *device, tbr_connection *const *driven, unsigned count, unsigned flags)
{
    if (!device->queue)
        return false;
    device_advance(device);
    device_submit(device);
    uint64_t first = device->head, tail = tbr_poll_many(device->queue, first, driven, count, flags);
    const struct tbr_completion *ring = tbr_completions(device->queue);
    while (device->head != tail)
        dispatch(device, &ring[device->head++ % TBR_RING_ENTRIES]);
    device_advance(device);
    return tail != first;
}

bool device_reap(tbr_device *device, unsigned flags)
{
    return reap(device, NULL, 0, flags);
}

/* The rails of a few peers are read on this thread, which spares each answer a hand-over. */
static bool drive_peers(tbr_device *device)
{
    tbr_connection *driven[2 * MOST_DRIVEN_PEERS];
    unsigned count = 0, peers = 0;
    FOR_EACH (struct peer, peer, &device->peers, node) {
        if (++peers > MOST_DRIVEN_PEERS)
            return device_reap(device, TBR_POLL_LAST);
        if (peer->incoming != peer->outgoing)
            driven[count++] = peer->incoming;
        driven[count++] = peer->outgoing;
    }
    return reap(device, driven, count, count ? TBR_POLL_AGAIN : TBR_POLL_LAST);
}

/* Runs the device for a caller that polls. Unless it `drives`, it may go to sleep next. */
void device_attend(tbr_device *device, bool drives)
{
    if (device->drives_from && os_now() >= device->drives_from)
        device->drives_from = 0;
    if (!drives || device->drives_from) {
        device_hand_back(device, true);
        return;
    }
    drive_peers(device);
    device->polled_at = os_now();
    device->has_lease = true;
}

void device_hand_back(tbr_device *device, bool wakes_thread)
{
    /* The rounds are bounded, since a peer could keep it busy for ever. */
    for (int round = 0; round < MOST_ROUNDS && device_reap(device, TBR_POLL_LAST); round++) {
    }
    device->has_lease = false;
    if (!wakes_thread)
        return;
    device->polled_at = 0;
    if (device->stands_by)
        os_event_signal(device->kick_fd);
    device->stands_by = false;
}

void device_wake_by(tbr_device *device, uint64_t deadline)
{
    if (deadline < device->wakes_at)
        os_event_signal(device->kick_fd);
    device->wakes_at = smaller(device->wakes_at, deadline);
}

/* Schedules the queue pairs whose deadlines have passed, and returns the next deadline. */
static uint64_t mind_deadlines(tbr_device *device, uint64_t now)
{
    uint64_t soonest = NEVER;
    FOR_EACH (tbr_qp, qp, &device->timed, timed_node) {
        uint64_t deadlines[] = {qp->requester.deadline, qp->responder.deadline}, next = NEVER;
        for (int at = 0; at < 2; at++) {
            if (deadlines[at] > now)
                next = smaller(next, deadlines[at]);
            else if (deadlines[at])
                qp_schedule(qp);
        }
        if (next == NEVER)
            list_remove(&qp->timed_node);
        soonest = smaller(soonest, next);
    }
    return soonest;
}

static void sleep_until(tbr_device *device, uint64_t deadline, bool watches_queue)
{
    struct pollfd watches[] = {{.fd = device->kick_fd, .events = POLLIN},
                               {.fd = tbr_queue_fd(device->queue), .events = POLLIN}};
    device->wakes_at = deadline;
    device->stands_by = !watches_queue;
    device_unlock(device);
    uint64_t left = deadline - smaller(deadline, os_now());
    struct timespec timeout = {(time_t)(left / SECOND), (long)(left % SECOND)};
    ppoll(watches, watches_queue ? 2 : 1, deadline == NEVER ? NULL : &timeout, NULL);
    if (watches[0].revents)
        os_event_clear(device->kick_fd);
    device_lock(device);
    device->stands_by = false;
}

static void let_contenders_in(tbr_device *device)
{
    device_unlock(device);
    for (uint64_t began = os_now(); device->contenders;)
        spin_pause(began);
    device_lock(device);
}

/* The spin for the next letter, which begins when one has moved. */
struct polling {
    uint64_t began, limit;
};

static void poll_mailboxes(tbr_device *device, struct polling *spin)
{
    bool moved = mailboxes_advance(device);
    if (drive_peers(device) || moved) {
        if (spin->limit)
            spin_end(true);
        spin->limit = spin_limit(spin->began = os_now(), MAILBOX_SPIN);
    } else if (spin->limit) {
        device_unlock(device);
        if (!spin_again(spin->began, spin->limit)) {
            spin_end(false);
            spin->limit = 0;
        }
        device_lock(device);
    } else {
        sleep_until(device, os_now() + MAILBOX_NAP, false);
    }
    let_contenders_in(device);
}

struct lapses {
    uint64_t last_at;
    unsigned in_a_row;
};

static void end_lapsed_lease(tbr_device *device, struct lapses *lapses, uint64_t now)
{
    device->has_lease = false;
    lapses->in_a_row = now < lapses->last_at + BETWEEN_LAPSES ? lapses->in_a_row + 1 : 1;
    lapses->last_at = now;
    if (device->exposed_regions && lapses->in_a_row >= LAPSES_IN_A_HABIT)
        lapses->last_at = device->drives_from = now + NO_DRIVING_FOR;
}

void *device_serve(void *argument)
{
    tbr_device *device = argument;
    struct polling polling = {0};
    struct lapses lapses = {0};
    device_lock(device);
    while (!device->is_stopping) {
        uint64_t now = os_now();
        device->wakes_at = NEVER;
        uint64_t deadline = mind_deadlines(device, now);
        if (!list_empty(&device->mailboxes)) {
            poll_mailboxes(device, &polling);
        } else if (device->polled_at + RECENTLY > now) {
            sleep_until(device, smaller(deadline, now + LOOK_IN), false);
        } else if (device->has_lease) {
            end_lapsed_lease(device, &lapses, now);
        } else if (device_reap(device, TBR_POLL_WOKEN | TBR_POLL_LAST)) {
            let_contenders_in(device);
        } else {
            sleep_until(device, deadline, true);
        }
    }
    device_unlock(device);
    return NULL;
}
