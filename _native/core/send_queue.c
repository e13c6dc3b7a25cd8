/* Sending messages and notifications.
 *
 * A message that fits the peer's credit goes unasked. One that does not is offered, and goes when
 * the peer grants it a buffer or returns enough credit, whichever comes first. */
#include "session.h"

static enum lane_kind kind_of(const struct op *op)
{
    return op->is_notification ? NOTIFICATIONS : MESSAGES;
}

uint32_t op_lane(const struct op *op)
{
    return op->channel->number << 1 | kind_of(op);
}

static struct send_queue *send_queue_of(const struct op *op)
{
    return &op->channel->send_queues[kind_of(op)];
}

static bool has_lane_credit(const struct op *op)
{
    return op->request.nbytes <= LANE_CREDIT_BYTES - send_queue_of(op)->used.bytes;
}

static bool has_credit(const struct op *op)
{
    const struct credit *total = &op->channel->session->used[kind_of(op)];
    return has_lane_credit(op) && op->request.nbytes <= SESSION_CREDIT_BYTES - total->bytes &&
           total->messages < SESSION_CREDIT_MESSAGES;
}

static void charge(struct op *op)
{
    assert(!op->charged && has_credit(op));
    struct credit *accounts[] = {&send_queue_of(op)->used,
                                 &op->channel->session->used[kind_of(op)]};
    for (int at = 0; at < 2; at++) {
        accounts[at]->bytes += op->request.nbytes;
        accounts[at]->messages++;
    }
    op->charged = true;
}

static void take_number(struct op *op)
{
    list_remove(&op->queue_node);
    op->number = send_queue_of(op)->next_number++;
}

static void announce(struct op *op, enum frame_type type)
{
    struct session *session = op->channel->session;
    struct stripe *stripe = stripe_new(session, op, type);
    stripe->frame.lane = op_lane(op);
    stripe->frame.key = op->number;
    stripe->frame.offset = op->index; /* tells this offer from an earlier one of the same number */
    stripe->frame.size = op->request.nbytes;
    stripe->frame.flags = op->charged ? FLAG_CHARGED : 0;
    stripe->frame.status = op->status == TBR_FAULT ? TBR_FAULT : TBR_OK;
    stripe_dispatch(session, stripe);
}

static enum start offer(struct op *op)
{
    assert(op->state == OP_WAITING && !send_queue_of(op)->offered);
    struct channel *channel = op->channel;
    if (channel->session->peer_closed) {
        op_abandon(op, TBR_CLOSED);
        return STARTED;
    }
    if (!stripes_have_room(channel->session, false))
        return AWAITS_ROOM;
    take_number(op);
    op->state = OP_OFFERED;
    send_queue_of(op)->offered = op;
    announce(op, FRAME_OFFER);
    return STARTED;
}

static enum start pursue_offer(struct op *op)
{
    if (op->state != OP_OFFERED)
        return AWAITS_ITS_CHANNEL;
    if (has_credit(op)) {
        charge(op);
        send_queue_of(op)->offered = NULL;
        cut_in_turn(op);
    } else if (op->channel->session->peer_closed) {
        op_abandon(op, TBR_CLOSED);
    } else {
        /* One that lacks its lane's credit is looked at again when that returns. */
        int size_class = 63 - __builtin_clzll(op->request.nbytes | 1);
        if (has_lane_credit(op))
            list_append_once(&op->channel->session->starved[kind_of(op)][size_class],
                             &op->queue_node);
        return AWAITS_ITS_CHANNEL;
    }
    return STARTED;
}

/* Whether it goes whole. While the links are busy, sharing a middle-sized one gains no time. */
static bool is_one_stripe(const struct op *op)
{
    const struct session *session = op->channel->session;
    if (op_is_small(op) || op->request.nbytes > 4 * SMALL_OPERATION)
        return op_is_small(op);
    uint64_t in_flight = 0;
    for (unsigned at = 0; at < session->link_count; at++)
        in_flight += session->links[at]->flows[PUSH].bytes;
    return in_flight >= op->request.nbytes;
}

static enum start start_small(struct op *op, bool follows_chain)
{
    struct session *session = op->channel->session;
    /* A notification names its own write, so that the peer can drop it if that fails. */
    bool names_write = op->partner && op->partner->state != OP_ENDED;
    struct stripe *after = NULL;
    if (follows_chain)
        after = stripe_find(session, names_write ? op->partner->number : op->channel->chain_end);
    assert(after || !names_write);
    struct link *link = pacing_next_in_chain(session, after, op->request.nbytes);
    if (!link || !(after ? stripes_may_chain(session, 1, op->request.nbytes)
                         : stripes_have_room(session, false)))
        return AWAITS_ROOM;
    take_number(op);
    charge(op);
    struct stripe *stripe = cut_now(op, op->request.nbytes, link, after);
    if (after && (op->is_notification || (op->request.flags & TBR_HALTS)))
        stripe->frame.flags |= FLAG_NEEDS_SUCCESS;
    return STARTED;
}

/* Resends a message that the peer turned away, with no trace, as an earlier stripe had failed. */
static enum start start_again(struct op *op)
{
    if (op->channel->halts)
        return AWAITS_ITS_CHANNEL;
    op->dropping = false;
    op->cursor = op->run = op->missing = 0;
    op->state = OP_WAITING;
    cut_in_turn(op);
    return STARTED;
}

/* Tells the peer of a message that did not land. Those queue ahead of the others. */
static enum start start_drop(struct op *op)
{
    if (!stripes_have_room(op->channel->session, false))
        return AWAITS_ROOM;
    list_remove(&op->queue_node);
    announce(op, FRAME_DROP);
    return STARTED;
}

enum start send_queue_start(struct channel *channel, enum lane_kind kind)
{
    struct send_queue *queue = &channel->send_queues[kind];
    struct op *op = LIST_FIRST(&queue->waiting, struct op, queue_node);
    if (op && op->dropping)
        return op->status ? start_drop(op) : start_again(op);
    if (queue->offered)
        return pursue_offer(queue->offered);
    if (!op || channel->halts || !op_allowance(op) || channel_has_earlier(channel, op, false))
        return AWAITS_ITS_CHANNEL;
    bool follows_chain = channel_has_earlier(channel, op, true);
    if (has_credit(op) && is_one_stripe(op))
        return start_small(op, follows_chain);
    if (follows_chain)
        return AWAITS_ITS_CHANNEL;
    if (!has_credit(op))
        return offer(op);
    take_number(op);
    charge(op);
    cut_in_turn(op);
    return STARTED;
}

/* Ends a message that has no stripe in flight, or queues it again if it did not land. */
void send_queue_message_settled(struct op *op)
{
    assert(!op->unsettled);
    struct send_queue *queue = send_queue_of(op);
    if (op->state != OP_CUT)
        return;
    if (op->missing && !op->dropping && !op->channel->session->finished) {
        op->dropping = true;
        list_append(queue->waiting.next, &op->queue_node);
        channel_schedule(op->channel);
        return;
    }
    if (op->dropping && !list_empty(&op->queue_node) && !op->channel->session->finished)
        return;
    if (queue->offered == op) {
        /* Without credit the peer keeps no trace of a dropped message, so its number is free. */
        queue->next_number -= op->dropping;
        queue->offered = NULL;
    }
    op_end(op);
}

/* Starts offers that now have credit. It looks only at the first of each size class. */
static void spend_session_credit(struct list starved[SIZE_CLASSES])
{
    for (struct list *waiting = starved; waiting < starved + SIZE_CLASSES; waiting++) {
        struct op *op;
        while ((op = LIST_FIRST(waiting, struct op, queue_node)) && has_credit(op)) {
            assert(op->state == OP_OFFERED);
            pursue_offer(op);
            channel_schedule(op->channel);
        }
    }
}

/* These two return false if the peer broke the protocol. */

bool send_queue_take_grant(struct channel *channel, const struct frame *frame)
{
    struct op *op = channel->send_queues[frame->lane & 1].offered;
    if (op && op->state == OP_OFFERED && op->index == frame->offset)
        cut_in_turn(op);
    return frame->offset < channel->next_index;
}

bool send_queue_take_credit(struct channel *channel, const struct frame *frame)
{
    struct credit *accounts[] = {&channel->send_queues[frame->lane & 1].used,
                                 &channel->session->used[frame->lane & 1]};
    if (frame->size > accounts[0]->bytes || frame->key > accounts[0]->messages)
        return false;
    for (int at = 0; at < 2; at++) {
        accounts[at]->bytes -= frame->size;
        accounts[at]->messages -= frame->key;
    }
    spend_session_credit(channel->session->starved[frame->lane & 1]);
    channel_schedule(channel);
    return true;
}
