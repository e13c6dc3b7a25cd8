/* The submission and completion rings. Completions that do not fit wait on a list, so none is lost
 * and any number of operations may be outstanding. */
#include <stdlib.h>
#include <string.h>

#include "engine.h"

enum { LONGEST_RUN = 64, LONGEST_SLEEP_MS = 50, WAKE_TOKEN = 0 };

static struct op *op_of(uint64_t operation)
{
    return (struct op *)(uintptr_t)operation;
}

/* ---- Submission ---- */

struct tbr_request *tbr_next_request(tbr_queue *queue)
{
    if (queue->request_tail - queue->request_head == TBR_RING_ENTRIES)
        return NULL;
    /* An empty ring starts over, so that one request at a time stays in one cache line. */
    if (queue->request_tail == queue->request_head)
        queue->request_tail = queue->request_head = 0;
    struct tbr_request *request = &queue->requests[queue->request_tail++ % TBR_RING_ENTRIES];
    *request = (struct tbr_request){0};
    return request;
}

static const struct tbr_request *pending_request(const tbr_queue *queue)
{
    bool empty = queue->request_head == queue->request_tail;
    return empty ? NULL : &queue->requests[queue->request_head % TBR_RING_ENTRIES];
}

static struct op *take_request(tbr_queue *queue, const struct tbr_request *request)
{
    assert(request == pending_request(queue) && request->connection->session);
    struct op *op =
        queue->spare_count ? op_renew(queue->spares[--queue->spare_count], request) : NULL;
    if (!op && !(op = op_new(request))) {
        queue->request_head = queue->request_tail;
        return NULL;
    }
    op->queue = request->flags & TBR_DETACHED ? request->connection->home : queue;
    if (request->operation)
        *request->operation = (uintptr_t)op;
    queue->request_head++;
    return op;
}

uint64_t tbr_submit(tbr_queue *queue)
{
    struct op *op = NULL;
    uint64_t now = os_now();
    for (const struct tbr_request *request = pending_request(queue); request;) {
        tbr_connection *connection = request->connection;
        unsigned flags = 0;
        bool speaks = false;
        connection_lock(connection);
        /* The peer can start on one run while the next is posted. */
        for (unsigned run = 0; request && request->connection == connection && run < LONGEST_RUN;
             run++) {
            flags |= request->flags;
            speaks |= !opcode_receives(request->opcode);
            if ((op = take_request(queue, request)))
                session_post(connection->session, op, now);
            request = pending_request(queue);
        }
        /* This caller will not come back to read the answer. */
        if (flags & TBR_DETACHED)
            drive_end_lease(connection);
        drive_posted(queue, connection, !(flags & (TBR_PROMPT | TBR_DETACHED)), speaks, now);
        connection_unlock(connection);
    }
    return (uintptr_t)op;
}

uint64_t tbr_post(tbr_queue *queue, tbr_connection *connection, uint64_t command, void *local,
                  uint64_t nbytes, uint64_t key, uint64_t offset, uint64_t operand,
                  uint64_t user_data)
{
    return tbr_post_more(NULL, queue, connection, command, local, nbytes, key, offset, operand,
                         user_data);
}

uint64_t tbr_post_more(const struct tbr_request *more, tbr_queue *queue, tbr_connection *connection,
                       uint64_t command, void *local, uint64_t nbytes, uint64_t key,
                       uint64_t offset, uint64_t operand, uint64_t user_data)
{
    struct tbr_request *request = tbr_next_request(queue);
    if (!request)
        return 0;
    if (more)
        *request = *more;
    request->connection = connection;
    request->opcode = (uint8_t)command;
    request->flags = (uint8_t)(command >> 8);
    request->channel = (uint32_t)(command >> 16) & 0xffffff;
    request->reduction = (uint8_t)(command >> 40);
    request->local = local;
    request->nbytes = nbytes;
    request->key = key;
    request->offset = offset;
    request->operand = operand;
    request->user_data = queue->last_user_data = user_data;
    return queue->last_posted = tbr_submit(queue);
}

uint64_t tbr_last_posted(tbr_queue *queue, uint64_t user_data)
{
    return queue->last_user_data == user_data ? queue->last_posted : 0;
}

int64_t tbr_take_message(tbr_connection *connection, uint32_t channel, void *local, uint64_t nbytes)
{
    connection_lock(connection);
    int64_t size = session_take_message(connection->session, channel, local, nbytes);
    connection_settle(connection, NULL);
    connection_unlock(connection);
    return size;
}

int64_t tbr_cancel(uint64_t operation)
{
    struct op *op = op_of(operation);
    tbr_connection *connection = op->request.connection;
    connection_lock(connection);
    if (op_is_moving(op)) {
        connection_quiesce(connection);
        if (!op->reported && op->request.opcode != TBR_READ)
            connection_recall(connection, op->request.runs ? NULL : op->request.local,
                              op->request.runs ? SIZE_MAX : op->request.nbytes);
    }
    int64_t value = op->reported && !op->status ? (int64_t)op->value : -1;
    if (!op->reported)
        session_cancel(connection->session, op, os_now());
    connection_settle(connection, NULL);
    connection_unlock(connection);
    return value;
}

void tbr_cancel_group(tbr_connection *connection, uint32_t group)
{
    connection_lock(connection);
    connection_stop_moving(connection);
    session_cancel_group(connection->session, group, os_now());
    connection_settle(connection, NULL);
    connection_unlock(connection);
}

int64_t tbr_pace(tbr_connection *connection, struct tbr_pace *pace, uint64_t allowed)
{
    connection_lock(connection);
    int64_t settled = session_pace(connection->session, pace, allowed, os_now());
    connection_settle(connection, NULL);
    connection_unlock(connection);
    return settled;
}

void tbr_pace_fail(tbr_connection *connection, struct tbr_pace *pace)
{
    connection_lock(connection);
    connection_stop_moving(connection);
    session_fail_paced(connection->session, pace, os_now());
    connection_settle(connection, NULL);
    connection_unlock(connection);
}

/* ---- Completion ---- */

tbr_queue *queue_publish(struct list *reported)
{
    struct op *op = LIST_FIRST(reported, struct op, report_node);
    for (;;) {
        tbr_queue *queue = op->queue;
        os_lock(&queue->done_lock);
        do {
            list_remove(&op->report_node);
            list_append(&queue->done, &op->report_node);
        } while ((op = LIST_FIRST(reported, struct op, report_node)) && op->queue == queue);
        queue->has_done = true;
        pthread_mutex_unlock(&queue->done_lock);
        if (!op)
            return queue;
        queue_wake_caller(queue);
    }
}

void queue_publish_event(tbr_connection *connection)
{
    /* What has failed must be seen before the end that caused it. */
    if (!list_empty(&connection->reported))
        queue_wake_caller(queue_publish(&connection->reported));
    tbr_queue *queue = connection->home;
    os_lock(&queue->done_lock);
    list_append_once(&queue->events, &connection->event_node);
    queue->has_done = true;
    pthread_mutex_unlock(&queue->done_lock);
    queue_wake_caller(queue);
}

/* One wake-up serves all that completes until the caller polls. */
void queue_wake_caller(tbr_queue *queue)
{
    if (queue->has_done && !queue->caller_polls && !queue->caller_woken &&
        !atomic_exchange(&queue->caller_woken, true))
        os_event_signal(queue->wake_fd);
}

struct tbr_completion *tbr_completions(tbr_queue *queue)
{
    return queue->completions;
}

static void retire(tbr_queue *queue, uint64_t head)
{
    assert(head - queue->completion_head <= queue->completion_tail - queue->completion_head);
    while (queue->completion_head != head) {
        uint64_t operation =
            queue->completions[queue->completion_head++ % TBR_RING_ENTRIES].operation;
        if (operation && queue->spare_count < TBR_RING_ENTRIES)
            queue->spares[queue->spare_count++] = op_of(operation);
        else if (operation)
            op_release(op_of(operation));
    }
}

static void fill(tbr_queue *queue)
{
    os_lock(&queue->done_lock);
    while (queue->completion_tail - queue->completion_head < TBR_RING_ENTRIES) {
        struct op *op = LIST_FIRST(&queue->done, struct op, report_node);
        tbr_connection *changed = LIST_FIRST(&queue->events, tbr_connection, event_node);
        if (!op && !changed)
            break;
        list_remove(op ? &op->report_node : &changed->event_node);
        queue->completions[queue->completion_tail++ % TBR_RING_ENTRIES] =
            op ? (struct tbr_completion){(uintptr_t)op, (uint64_t)op->status, op->value,
                                         op->request.user_data}
               : (struct tbr_completion){0, TBR_EVENT, 0, changed->tag};
    }
    queue->has_done = !list_empty(&queue->done) || !list_empty(&queue->events);
    pthread_mutex_unlock(&queue->done_lock);
}

/* Waits for the queue's poller and serves it. Returns whether only rails had woken it. */
static bool take_wake_ups(tbr_queue *queue, int patience_ms)
{
    uint64_t tokens[OS_MOST_EVENTS];
    queue->caller_polls = !patience_ms;
    unsigned count = os_wait_for_input(queue->poller, tokens, queue->has_done ? 0 : patience_ms);
    queue->caller_polls = true;
    bool only_rails = count;
    for (unsigned at = 0; at < count; at++) {
        if (tokens[at] != WAKE_TOKEN) {
            drive_woken(queue, (struct port *)(uintptr_t)tokens[at]);
            continue;
        }
        os_event_clear(queue->wake_fd);
        queue->caller_woken = only_rails = false;
    }
    return only_rails;
}

uint64_t tbr_poll(tbr_queue *queue, uint64_t head, tbr_connection *drive, unsigned flags)
{
    return tbr_poll_many(queue, head, &drive, drive != NULL, flags);
}

uint64_t tbr_poll_many(tbr_queue *queue, uint64_t head, tbr_connection *const *connections,
                       unsigned count, unsigned flags)
{
    retire(queue, head);
    queue->posts_since_poll = 0;
    queue->caller_polls = true;
    if (flags & TBR_POLL_WOKEN)
        take_wake_ups(queue, 0);
    if ((flags & TBR_POLL_LAST) && (queue->driven_count > 1 || !count ||
                                    (queue->driven_count && queue->driven[0] != *connections)))
        drive_hand_back(queue, KEEP_ALL);
    if (count)
        drive(queue, connections, count,
              flags & TBR_POLL_AGAIN   ? 0
              : flags & TBR_POLL_SLEEP ? LONG_SPIN
                                       : SHORT_SPIN);
    if ((flags & TBR_POLL_LAST) && !queue->has_done)
        drive_hand_back(queue, count ? KEEP_WATCHED : KEEP_NONE);
    /* Only the rails that it watches can end a sleep with nothing done, and their leases end. */
    while ((flags & TBR_POLL_SLEEP) && !queue->has_done && take_wake_ups(queue, LONGEST_SLEEP_MS)) {
    }
    if (queue->has_done)
        fill(queue);
    queue->caller_polls = false;
    queue_wake_caller(queue);
    return queue->completion_tail;
}

/* ---- Queues ---- */

tbr_queue *tbr_queue_new(tbr_engine *engine)
{
    tbr_queue *queue = engine->newest_queue;
    while (queue && atomic_exchange(&queue->in_use, true))
        queue = queue->older;
    if (queue || !(queue = aligned_alloc(_Alignof(tbr_queue), sizeof *queue)))
        return queue;
    memset(queue, 0, offsetof(tbr_queue, requests));
    queue->wake_fd = os_event_new();
    queue->poller = os_poller_new();
    if (queue->wake_fd < 0 || queue->poller < 0 ||
        !os_watch_input(queue->poller, queue->wake_fd, WAKE_TOKEN)) {
        os_close(queue->wake_fd);
        os_close(queue->poller);
        free(queue);
        return NULL;
    }
    queue->engine = engine;
    queue->in_use = true;
    pthread_mutex_init(&queue->done_lock, NULL);
    list_init(&queue->done);
    list_init(&queue->events);
    while (!atomic_compare_exchange_weak(&engine->newest_queue, &queue->older, queue)) {
    }
    return queue;
}

void tbr_queue_free(tbr_queue *queue)
{
    queue->drives_bulk = false;
    drive_hand_back(queue, KEEP_NONE);
    do {
        fill(queue);
        retire(queue, queue->completion_tail);
    } while (queue->has_done);
    while (queue->spare_count)
        op_release(queue->spares[--queue->spare_count]);
    queue->completion_head = queue->completion_tail = 0;
    queue->in_use = false;
}

int tbr_queue_fd(tbr_queue *queue)
{
    return queue->poller;
}

void tbr_queue_wake(tbr_queue *queue)
{
    os_event_signal(queue->wake_fd);
}

void tbr_queue_drive_bulk(tbr_queue *queue, bool drives)
{
    if (!drives)
        drive_end_bulk(queue);
    queue->drives_bulk = drives;
}

void queue_destroy(tbr_queue *queue)
{
    tbr_queue_free(queue);
    pthread_mutex_destroy(&queue->done_lock);
    os_close(queue->wake_fd);
    os_close(queue->poller);
    free(queue);
}
