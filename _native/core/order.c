/* When a channel's writes, reads and atomics may start.
 *
 * They start in posting order, and one that must follow another has two ways to do so. A small one
 * joins the chain: it goes on the same rail right behind the last chained stripe and names it, and
 * the peer refuses it until that stripe is done. This costs no round trip. All others are loose,
 * and wait here until the operations that they conflict with have ended. */
#include "session.h"

void channel_init(struct channel *channel, struct session *session, uint32_t number)
{
    channel->session = session;
    channel->number = number;
    list_init(&channel->waiting);
    list_init(&channel->chained);
    list_init(&channel->loose);
    list_init(&channel->runnable_node);
    for (int direction = 0; direction < DIRECTIONS; direction++) {
        list_init(&channel->bulk[direction]);
        list_init(&channel->bulk_nodes[direction]);
    }
    for (unsigned kind = 0; kind < LANE_KINDS; kind++) {
        struct receive_queue *queue = &channel->receive_queues[kind];
        queue->lane = number << 1 | kind;
        list_init(&queue->receives);
        list_init(&queue->owing_node);
        list_init(&queue->due_node);
        list_init(&channel->send_queues[kind].waiting);
    }
}

void channel_schedule(struct channel *channel)
{
    list_append_once(&channel->session->runnable, &channel->runnable_node);
}

static bool modifies(const struct op *op)
{
    return op->request.opcode != TBR_READ;
}

static bool must_follow_any(const struct op *op, const struct list *active)
{
    if (op->request.flags & TBR_FENCE)
        return !list_empty(active);
    for (const struct list *node = active->previous; node != active; node = node->previous) {
        const struct op *earlier = CONTAINER_OF(node, struct op, active_node);
        if (earlier->low < op->high && op->low < earlier->high &&
            earlier->request.key == op->request.key && (modifies(op) || modifies(earlier)))
            return true;
    }
    return false;
}

static bool must_follow_loose(const struct channel *channel, const struct op *op)
{
    if (!modifies(op) && !channel->loose_writers && !(op->request.flags & TBR_FENCE))
        return false;
    return must_follow_any(op, &channel->loose);
}

static void activate(struct channel *channel, struct op *op, bool chained)
{
    assert(op->state == OP_WAITING && channel->active < ACTIVE_LIMIT);
    assert(!chained || modifies(op));
    list_remove(&op->queue_node);
    list_append(chained ? &channel->chained : &channel->loose, &op->active_node);
    op->chained = chained;
    channel->active++;
    channel->loose_writers += !chained && modifies(op);
}

void channel_retire(struct channel *channel, struct op *op)
{
    assert(channel->loose_writers <= channel->active);
    if (!list_empty(&op->active_node)) {
        list_remove(&op->active_node);
        channel->active--;
        channel->loose_writers -= !op->chained && modifies(op);
    }
    channel_schedule(channel);
}

static enum start start_small(struct channel *channel, struct op *op)
{
    struct session *session = channel->session;
    enum direction direction = op_direction(op);
    if (!stripes_have_room(session, false))
        return AWAITS_ROOM;
    struct stripe *last = stripe_find(session, channel->chain_end);
    bool follows = last && last->link && pacing_has_room(last->link, direction);
    struct link *link =
        follows ? last->link : pacing_quickest(session, direction, op->request.nbytes, true);
    if (!link)
        return AWAITS_ROOM;
    if (last && !follows && must_follow_any(op, &channel->chained))
        return AWAITS_ITS_CHANNEL;
    /* Nothing may be chained to a read: if it is repeated, it must not see a later write. */
    activate(channel, op, modifies(op) && (follows || !last));
    struct stripe *stripe = cut_small(op, link, follows ? last : NULL);
    if (op->chained)
        op->number = channel->chain_end = stripe->frame.sequence;
    return STARTED;
}

static enum start start_memory_op(struct channel *channel)
{
    struct op *op = LIST_FIRST(&channel->waiting, struct op, queue_node);
    if (!op || channel->active >= ACTIVE_LIMIT || must_follow_loose(channel, op))
        return AWAITS_ITS_CHANNEL;
    if (op_is_small(op))
        return start_small(channel, op);
    if (must_follow_any(op, &channel->chained))
        return AWAITS_ITS_CHANNEL;
    activate(channel, op, false);
    cut_in_turn(op);
    return STARTED;
}

/* Returns false if something could start but for the lack of room. */
bool channel_advance(struct channel *channel)
{
    unsigned outcomes;
    do {
        outcomes = 1u << start_memory_op(channel);
        outcomes |= 1u << send_queue_start(channel, NOTIFICATIONS);
        outcomes |= 1u << send_queue_start(channel, MESSAGES);
    } while (outcomes & 1u << STARTED);
    return !(outcomes & 1u << AWAITS_ROOM);
}

static bool precedes(const struct op *candidate, const struct op *op)
{
    return candidate && candidate->index < op->index;
}

/* Whether a memory operation that was posted before `op` has not ended. */
bool channel_has_earlier(const struct channel *channel, const struct op *op, bool chained_too)
{
    return precedes(LIST_FIRST(&channel->waiting, struct op, queue_node), op) ||
           precedes(LIST_FIRST(&channel->loose, struct op, active_node), op) ||
           (chained_too && precedes(LIST_FIRST(&channel->chained, struct op, active_node), op));
}
