/* The submission and completion rings. Completions that do not fit wait on a list, so none is lost
 * and any number of operations may be outstanding. */
#include "engine.h"

static struct op *op_of(uint64_t operation)
{
    return (struct op *)(uintptr_t)operation;
}

/* ---- Submission ---- */

struct tbr_request *tbr_next_request(tbr_engine *engine)
{
    if (engine->request_tail - engine->request_head == TBR_RING_ENTRIES)
        return NULL;
    /* An empty ring starts over, so that one request at a time stays in one cache line. */
    if (engine->request_tail == engine->request_head)
        engine->request_tail = engine->request_head = 0;
    struct tbr_request *request = &engine->requests[engine->request_tail++ % TBR_RING_ENTRIES];
    *request = (struct tbr_request){0};
    return request;
}

static const struct tbr_request *pending_request(const tbr_engine *engine)
{
    bool empty = engine->request_head == engine->request_tail;
    return empty ? NULL : &engine->requests[engine->request_head % TBR_RING_ENTRIES];
}

uint64_t tbr_submit(tbr_engine *engine)
{
    struct op *op = NULL;
    uint64_t now = os_now();
    for (const struct tbr_request *request; (request = pending_request(engine));) {
        tbr_connection *connection = request->connection;
        if (!(op = op_new(request))) {
            engine->request_head = engine->request_tail;
            break;
        }
        engine->request_head++;
        connection_lock(connection);
        session_post(connection->session, op, now);
        request = pending_request(engine);
        if (!request || request->connection != connection)
            drive_posted(connection);
        connection_unlock(connection);
    }
    return (uintptr_t)op;
}

uint64_t tbr_post(tbr_connection *connection, uint64_t command, void *local, uint64_t nbytes,
                  uint64_t key, uint64_t offset, uint64_t operand, uint64_t user_data)
{
    struct tbr_request *request = tbr_next_request(connection->engine);
    if (!request)
        return 0;
    request->connection = connection;
    request->opcode = (uint8_t)command;
    request->flags = (uint8_t)(command >> 8);
    request->channel = (uint16_t)(command >> 16);
    request->reduction = (uint8_t)(command >> 32);
    request->local = local;
    request->nbytes = nbytes;
    request->key = key;
    request->offset = offset;
    request->operand = operand;
    request->user_data = user_data;
    return tbr_submit(connection->engine);
}

int64_t tbr_cancel(uint64_t operation)
{
    struct op *op = op_of(operation);
    tbr_connection *connection = op->request.connection;
    connection_lock(connection);
    if (op_is_moving(op)) {
        connection_quiesce(connection);
        if (!op->reported && op->request.opcode != TBR_READ)
            connection_recall(connection, op->request.local, op->request.nbytes);
    }
    int64_t value = op->reported && !op->status ? (int64_t)op->value : -1;
    if (!op->reported)
        session_cancel(connection->session, op, os_now());
    connection_settle(connection, NULL);
    connection_unlock(connection);
    return value;
}

/* ---- Completion ---- */

/* The connection is locked. */
void rings_publish(tbr_connection *connection, bool with_news)
{
    tbr_engine *engine = connection->engine;
    os_lock(&engine->done_lock);
    list_splice(&engine->done, &connection->reported);
    if (with_news)
        list_append_once(&engine->news, &connection->news_node);
    engine->has_done = true;
    pthread_mutex_unlock(&engine->done_lock);
}

/* One wake-up serves all that completes until the caller polls. */
void rings_wake_caller(tbr_engine *engine)
{
    if (engine->has_done && !engine->caller_polls && !engine->caller_woken &&
        !atomic_exchange(&engine->caller_woken, true))
        os_event_signal(engine->wake_fd);
}

struct tbr_completion *tbr_completions(tbr_engine *engine)
{
    return engine->completions;
}

static void retire(tbr_engine *engine, uint64_t head)
{
    while (engine->completion_head != head) {
        uint64_t operation =
            engine->completions[engine->completion_head++ % TBR_RING_ENTRIES].operation;
        if (operation)
            op_release(op_of(operation));
    }
}

static void fill(tbr_engine *engine)
{
    os_lock(&engine->done_lock);
    while (engine->completion_tail - engine->completion_head < TBR_RING_ENTRIES) {
        struct op *op = LIST_FIRST(&engine->done, struct op, report_node);
        tbr_connection *changed = LIST_FIRST(&engine->news, tbr_connection, news_node);
        if (!op && !changed)
            break;
        list_remove(op ? &op->report_node : &changed->news_node);
        engine->completions[engine->completion_tail++ % TBR_RING_ENTRIES] =
            op ? (struct tbr_completion){(uintptr_t)op, (uint64_t)op->status, op->value,
                                         op->request.user_data}
               : (struct tbr_completion){0, TBR_NEWS, 0, changed->tag};
    }
    engine->has_done = !list_empty(&engine->done) || !list_empty(&engine->news);
    pthread_mutex_unlock(&engine->done_lock);
}

uint64_t tbr_poll(tbr_engine *engine, uint64_t head, tbr_connection *drive, unsigned flags)
{
    retire(engine, head);
    engine->caller_polls = true;
    if (flags & TBR_POLL_WOKEN) {
        os_event_clear(engine->wake_fd);
        engine->caller_woken = false;
    }
    if (flags & TBR_POLL_LAST)
        drive_hand_back(engine, true);
    if (drive)
        drive_for_completion(drive);
    if ((flags & TBR_POLL_LAST) && !engine->has_done)
        drive_hand_back(engine, false);
    if (engine->has_done)
        fill(engine);
    engine->caller_polls = false;
    rings_wake_caller(engine);
    return engine->completion_tail;
}

void rings_discard(tbr_engine *engine)
{
    do {
        fill(engine);
        retire(engine, engine->completion_tail);
    } while (engine->has_done);
}
