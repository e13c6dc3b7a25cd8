/* When a channel's writes, reads and atomics may start.
 *
 * They start in posting order, and one that must follow another has two ways to do so. A store of
 * up to LARGEST_CHAINED joins the chain: each of its stripes names the last chained one, and goes
 * on any rail. The peer holds it until that is done, so order costs no round trip. All others are
 * loose, and wait here until the operations that they conflict with have ended. */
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

/* The size of its stripes. Alone, it is shared among the links. Behind others it need not be. */
static uint64_t chained_stripe_bytes(const struct op *op, const struct stripe *last)
{
    const struct session *session = op->channel->session;
    if (op_is_small(op))
        return larger(op->request.nbytes, 1);
    unsigned usable = session_usable_links(session);
    if (usable <= 1)
        return 16 * LEAST_SHARE;
    uint64_t share = op->request.nbytes / usable + LEAST_SHARE - 1;
    return last ? 4 * LEAST_SHARE : clamp(share / LEAST_SHARE, 1, 4) * LEAST_SHARE;
}

static enum start start_chained(struct channel *channel, struct op *op, const struct stripe *last)
{
    struct session *session = channel->session;
    uint64_t left = op->request.nbytes, each = chained_stripe_bytes(op, last);
    struct link *link = pacing_next_in_chain(session, last, smaller(left, each));
    if (!link || !stripes_may_chain(session, larger((left + each - 1) / each, 1), left))
        return AWAITS_ROOM;
    activate(channel, op, true);
    for (uint8_t flags = 0;; flags = FLAG_NEEDS_SUCCESS) {
        struct stripe *stripe = cut_now(op, smaller(left, each), link, last);
        stripe->frame.flags |= flags;
        channel->chain_is_spread = last && (channel->chain_is_spread || last->link != link);
        op->number = channel->chain_end = stripe->frame.sequence;
        last = stripe;
        if (!(left -= stripe->nbytes))
            return STARTED;
        /* The rest may overfill the windows. */
        if (!(link = pacing_next_in_chain(session, last, smaller(left, each))))
            link = pacing_quickest(session, PUSH, smaller(left, each), false);
    }
}

/* Starts a small operation outside the chain. Nothing may be chained to a read: if it is repeated,
 * it must not see a later write. And since the peer does not hold one, it follows the chain only if
 * all of that is ahead of it on one link. */
static enum start start_small_loose(struct channel *channel, struct op *op,
                                    const struct stripe *after)
{
    struct session *session = channel->session;
    enum direction direction = op_direction(op);
    if (after &&
        (channel->chain_is_spread || !after->link || !pacing_has_room(after->link, direction)))
        return AWAITS_ITS_CHANNEL;
    struct link *link =
        after ? after->link : pacing_quickest(session, direction, op->request.nbytes, true);
    if (!link || !(after ? stripes_may_chain(session, 1, 0) : stripes_have_room(session, false)))
        return AWAITS_ROOM;
    activate(channel, op, false);
    cut_now(op, op->request.nbytes, link, after);
    return STARTED;
}

static enum start start_memory_op(struct channel *channel)
{
    struct op *op = LIST_FIRST(&channel->waiting, struct op, queue_node);
    if (!op || !op_allowance(op) || channel->active >= ACTIVE_LIMIT)
        return AWAITS_ITS_CHANNEL;
    if (must_follow_loose(channel, op)) {
        op->has_waited = true;
        return AWAITS_ITS_CHANNEL;
    }
    const struct stripe *last = stripe_find(channel->session, channel->chain_end);
    bool is_small = op_is_small(op);
    bool may_chain =
        modifies(op) && !op->request.rows && (is_small || op->request.nbytes <= LARGEST_CHAINED);
    /* A chain that stays on one link costs nothing, and spares what follows a wait. */
    if (may_chain && is_small &&
        (!last || (last->link &&
                   last->link == pacing_next_in_chain(channel->session, last, op->request.nbytes))))
        return start_chained(channel, op, last);
    bool follows = last && must_follow_any(op, &channel->chained);
    if (may_chain && (follows || op->has_waited || (op->request.flags & TBR_FENCE)))
        return start_chained(channel, op, last);
    if (is_small)
        return start_small_loose(channel, op, follows ? last : NULL);
    if (follows)
        return AWAITS_ITS_CHANNEL;
    activate(channel, op, false);
    cut_in_turn(op);
    return STARTED;
}

/* Starts all that can start. Returns false if something more could, but for the lack of room. */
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
