/* The life of a session: posting, cancelling, closing and ending. */
#include "session.h"

#include <stdlib.h>

struct session *session_new(const struct session_host *host, uint64_t timeout_ns, uint64_t seed,
                            uint64_t now)
{
    struct session *session = calloc(1, sizeof *session);
    if (!session)
        return NULL;
    session->host = *host;
    session->timeout = timeout_ns;
    session->seed = session->channels.seed = session->messages.seed = session->gates.seed = seed;
    session->now = session->heard_at = session->deadline = now;
    session->oldest_sequence = session->next_sequence = 1;
    session->best_standing = GONE;
    struct list *lists[] = {&session->live,       &session->runnable,    &session->owing,
                            &session->due,        &session->unassigned,  &session->bulk[PUSH],
                            &session->bulk[PULL], &session->held_by_peer};
    for (size_t at = 0; at < LANE_KINDS * SIZE_CLASSES; at++)
        list_init(&session->starved[at / SIZE_CLASSES][at % SIZE_CLASSES]);
    for (size_t at = 0; at < sizeof lists / sizeof *lists; at++)
        list_init(lists[at]);
    return session;
}

void session_free(struct session *session)
{
    assert(session->finished && !session->link_count);
    assert(list_empty(&session->live) && !session->backlog[PUSH] && !session->backlog[PULL]);
    assert(!session->holdable_bytes);
    held_free_all(session);
    table_clear(&session->messages, message_free);
    spares_free(&session->spares);
    table_clear(&session->channels, free);
    table_clear(&session->gates, free);
    free(session);
}

/* Returns NULL, and ends the session, if memory ran out. */
struct channel *session_channel(struct session *session, uint32_t number)
{
    struct channel *channel = session->recent_channel;
    if (channel && channel->number == number)
        return channel;
    channel = table_find(&session->channels, number);
    if (!channel) {
        channel = calloc(1, sizeof *channel);
        if (!channel || !table_insert(&session->channels, number, channel)) {
            free(channel);
            session_fail(session, TBR_NO_MEMORY);
            return NULL;
        }
        channel_init(channel, session, number);
    }
    return session->recent_channel = channel;
}

/* Advances the time, never backwards: threads read the clock before they get the lock. */
void session_enter(struct session *session, uint64_t now)
{
    session->now = larger(session->now, now);
}

static void advance_closing(struct session *session)
{
    if (!session->close_sent && list_empty(&session->live) && stripes_have_room(session, false)) {
        session->close_sent = true;
        stripe_dispatch(session, stripe_new(session, NULL, FRAME_CLOSE));
    }
    if (session->close_acknowledged && session->peer_closed)
        session_fail(session, TBR_CLOSED);
}

/* Starts all that can start. Every call from the host ends with this. */
void session_advance(struct session *session)
{
    if (session->end_status)
        return;
    receive_queues_send_due(session);
    struct channel *channel;
    while ((channel = LIST_FIRST(&session->runnable, struct channel, runnable_node))) {
        list_remove(&channel->runnable_node);
        if (!channel_advance(channel)) {
            channel_schedule(channel);
            break;
        }
    }
    if (session->closing)
        advance_closing(session);
}

static bool is_receive(const struct op *op)
{
    return opcode_receives(op->request.opcode);
}

static bool post_notification(struct channel *channel, struct op *write)
{
    struct op *op = op_new(&(struct tbr_request){
        .opcode = TBR_SEND, .nbytes = sizeof(struct tbr_notification), .local = write});
    if (!op)
        return false;
    op->body[0] = write->request.operand;
    op->body[1] = write->request.key;
    op->body[2] = write->request.offset;
    op->body[3] = write->request.nbytes;
    op->request.local = op->body;
    op->is_notification = op->reported = true;
    op->partner = write;
    write->partner = op;
    write->holds++;
    op_enlist(op, channel, &channel->send_queues[NOTIFICATIONS].waiting);
    op_release(op);
    return true;
}

static int refusal(const struct session *session, const struct op *op)
{
    if (op->status || is_receive(op))
        return op->status;
    return session->end_status ? session->end_status : session->closing ? TBR_CLOSED : TBR_OK;
}

void session_post(struct session *session, struct op *op, uint64_t now)
{
    assert(op->state == OP_NEW && !op->reported);
    session_enter(session, now);
    struct channel *channel = session_channel(session, op->request.channel);
    op->status = channel ? refusal(session, op) : TBR_NO_MEMORY;
    if (op->status) {
        op_report(session, op);
    } else if (is_receive(op)) {
        receive_queue_post(channel, op);
    } else if (op->request.opcode == TBR_SEND) {
        op_enlist(op, channel, &channel->send_queues[MESSAGES].waiting);
    } else {
        op_enlist(op, channel, &channel->waiting);
        if ((op->request.flags & TBR_NOTIFY) && !post_notification(channel, op))
            op_abandon(op, TBR_NO_MEMORY);
    }
    session_advance(session);
}

int64_t session_take_message(struct session *session, uint32_t number, uint8_t *target,
                             uint64_t room)
{
    struct channel *channel = session->messages.count ? session_channel(session, number) : NULL;
    int64_t size = channel ? receive_queue_take(channel, target, room) : -1;
    session_advance(session);
    return size;
}

bool op_is_moving(const struct op *op)
{
    if (op->reported)
        return false;
    return is_receive(op) ? receive_queue_is_filling(op) : op->state > OP_OFFERED;
}

void session_cancel(struct session *session, struct op *op, uint64_t now)
{
    assert(!op_is_moving(op) || session_is_quiet(session));
    if (op->reported)
        return;
    session_enter(session, now);
    if (is_receive(op))
        receive_queue_cancel(op);
    else
        op_abandon(op, TBR_CANCELLED);
    session_advance(session);
}

int64_t session_pace(struct session *session, struct tbr_pace *pace, uint64_t allowed, uint64_t now)
{
    if (pace->operation && allowed > pace->allowed) {
        session_enter(session, now);
        pace->allowed = allowed;
        op_go_on(pace->operation);
        session_advance(session);
    }
    return pace->operation ? (int64_t)op_settled_bytes(pace->operation) : -1;
}

void session_fail_paced(struct session *session, struct tbr_pace *pace, uint64_t now)
{
    assert(session_is_quiet(session));
    session_enter(session, now);
    if (pace->operation)
        op_abandon(pace->operation, TBR_FAULT);
    session_advance(session);
}

/* Cancels a group's operations, latest first, so that none starts as an earlier one ends. */
void session_cancel_group(struct session *session, uint32_t group, uint64_t now)
{
    assert(group && session_is_quiet(session));
    session_enter(session, now);
    for (struct list *node = session->live.previous; node != &session->live;) {
        struct op *op = CONTAINER_OF(node, struct op, live_node);
        node = node->previous;
        if (op->request.group == group && !op->reported)
            op_abandon(op, TBR_CANCELLED);
    }
    session_advance(session);
}

void session_resume(struct session *session, uint32_t number, uint64_t now)
{
    session_enter(session, now);
    struct channel *channel = table_find(&session->channels, number);
    if (channel && channel->halts) {
        channel->halts--;
        channel_schedule(channel);
    }
    session_advance(session);
}

void session_close(struct session *session, uint64_t now)
{
    session_enter(session, now);
    if (!session->closing)
        session->progress_at = session->now;
    session->closing = true;
    session_advance(session);
}

void session_fail(struct session *session, int status)
{
    assert(status != TBR_OK);
    /* Once the peer has closed and all our work is done, nothing can be lost any more. */
    if (!session->end_status)
        session->end_status = session->peer_closed && session->close_sent ? TBR_CLOSED : status;
}

int session_end_status(const struct session *session)
{
    return session->end_status;
}

void session_finish(struct session *session, uint64_t now)
{
    assert(session->end_status && !session->finished && session_is_quiet(session));
    session_enter(session, now);
    session->finished = session->has_event = true;
    for (unsigned at = 0; at < session->link_count; at++) {
        struct link *link = session->links[at];
        link_rx_divert(link);
        link_tx_detach_all(link);
        link_part(link, bye_reason_of(session->end_status));
    }
    while (session->oldest_sequence != session->next_sequence)
        stripe_settle(session, stripe_find(session, session->oldest_sequence), session->end_status,
                      0);
    struct op *op;
    while ((op = LIST_FIRST(&session->live, struct op, live_node)))
        op_abandon(op, session->end_status);
    receive_queues_wake(session);
}

bool session_finished(const struct session *session)
{
    return session->finished;
}

bool session_take_event(struct session *session)
{
    bool has_event = session->has_event;
    session->has_event = false;
    return has_event;
}

uint64_t session_load(const struct session *session)
{
    uint64_t load = session->backlog[PUSH] + session->backlog[PULL];
    for (unsigned at = 0; at < session->link_count; at++) {
        const struct link *link = session->links[at];
        load += link->flows[PUSH].bytes + link->flows[PULL].bytes + link->rx.remaining +
                link->tx.nbytes + link->answers.count * SMALL_OPERATION;
    }
    return load;
}

uint64_t session_messages_waiting(const struct session *session)
{
    return session->messages.count;
}

uint64_t session_messages_landed(const struct session *session)
{
    return session->messages_landed;
}

uint64_t session_round_trip(const struct session *session)
{
    uint64_t least = 0;
    for (unsigned at = 0; at < session->link_count; at++) {
        const struct link *link = session->links[at];
        if (link->rtt && (!least || link->rtt < least) && link_is_usable(link))
            least = link->rtt;
    }
    return least;
}

unsigned session_usable_links(const struct session *session)
{
    unsigned usable = 0;
    for (unsigned at = 0; at < session->link_count; at++)
        usable += link_is_usable(session->links[at]);
    return usable;
}

void session_defer_acks(struct session *session, bool defers)
{
    session->defers_acks = defers;
}
