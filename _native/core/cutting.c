/* Cutting operations into stripes. A small or a chained one is cut when it starts. The others queue
 * by channel, and links cut from them as they have room, with the channels taking turns. */
#include "session.h"

/* The target gathers a stripe of sums or of rows before it applies it, and this much stays in
 * cache. */
#define STAGED_STRIPE (16 * LEAST_SHARE)
/* A local run of this size is worth stripes of its own, which spares gathering it. */
#define LONG_RUN (4 * LEAST_SHARE)

/* Whether it is one stripe. With one rail there is nothing to share, so the limit is higher. */
bool op_is_small(const struct op *op)
{
    const struct session *session = op->channel->session;
    uint64_t limit = SMALL_OPERATION;
    if (session->link_count == 1)
        limit = clamp(session->links[0]->stripe_bytes, limit, 8 * limit);
    return !op->request.rows && op->request.nbytes <= limit;
}

enum direction op_direction(const struct op *op)
{
    return op->request.opcode == TBR_READ ? PULL : PUSH;
}

static uint64_t run_start(const struct op *op, uint64_t run)
{
    return run ? op->request.runs[run - 1].end : 0;
}

static uint64_t run_at_cursor(struct op *op)
{
    assert(op->cursor < op->request.nbytes);
    while (op->request.runs[op->run].end <= op->cursor)
        op->run++;
    return op->run;
}

static void place_in_runs(struct stripe *stripe, struct op *op)
{
    uint64_t first = run_at_cursor(op), last = first;
    while (op->request.runs[last].end < op->cursor + stripe->nbytes)
        last++;
    stripe->runs = (struct runs){op->request.runs + first, run_start(op, first), last - first + 1};
    stripe->cursor = op->cursor;
    stripe->data = runs_at(&stripe->runs, op->cursor, 1).iov_base;
}

static struct stripe *cut(struct op *op, uint64_t remote_offset, uint64_t nbytes)
{
    assert(nbytes <= TBR_MAX_STRIPE && op->cursor + nbytes <= op->request.nbytes);
    static const enum frame_type types[] = {
        [TBR_WRITE] = FRAME_WRITE,         [TBR_READ] = FRAME_READ,
        [TBR_FETCH_ADD] = FRAME_FETCH_ADD, [TBR_COMPARE_SWAP] = FRAME_COMPARE_SWAP,
        [TBR_SEND] = FRAME_MESSAGE,        [TBR_ACCUMULATE] = FRAME_ACCUMULATE,
        [TBR_WRITE_PACKED] = FRAME_PACKED,
    };
    const struct tbr_request *request = &op->request;
    struct stripe *stripe = stripe_new(op->channel->session, op, types[request->opcode]);
    struct frame *frame = &stripe->frame;
    stripe->nbytes = frame->length = (uint32_t)nbytes;
    if (nbytes && request->runs)
        place_in_runs(stripe, op);
    else if (nbytes)
        stripe->data = (uint8_t *)request->local + op->cursor;
    frame->key = request->key;
    frame->offset = remote_offset;
    frame->size = nbytes;
    if (frame->type == FRAME_WRITE || frame->type == FRAME_ACCUMULATE) {
        frame->lane = request->reduction;
        /* A write that overshoots its region is then refused in every stripe. */
        frame->size = op->high - remote_offset + request->beyond;
    } else if (frame->type == FRAME_READ) {
        frame->length = 0;
    } else if (frame->type == FRAME_COMPARE_SWAP) {
        frame->length = 2 * sizeof(uint64_t);
    } else if (frame->type == FRAME_MESSAGE) {
        frame->lane = op_lane(op);
        frame->key = op->number;
        frame->offset = op->cursor;
        frame->size = request->nbytes;
        frame->flags = op->charged ? FLAG_CHARGED : 0;
        op->missing++;
    }
    frame->flags |= request->flags & TBR_UNCACHED ? FLAG_BOUNCE : 0;
    op->cursor += nbytes;
    return stripe;
}

struct stripe *cut_now(struct op *op, uint64_t nbytes, struct link *link,
                       const struct stripe *after)
{
    struct stripe *stripe = cut(op, op->request.offset + op->cursor, nbytes);
    bool pauses = op->request.opcode == TBR_READ && op_allowance(op) <= op->request.nbytes;
    op->state = pauses ? OP_PAUSED : OP_CUT;
    if (after) {
        stripe->frame.after = (uint16_t)(stripe->frame.sequence - after->frame.sequence);
        link->session->holdable_bytes += frame_held_bytes(&stripe->frame);
        assert(link->session->holdable_bytes <= HELD_BYTES);
    }
    stripe->frame.flags |= op->request.flags & TBR_DELAYED_ACK ? FLAG_DELAYED_ACK : 0;
    stripe_assign(stripe, link);
    return stripe;
}

/* Its part of the backlog: one byte more than is left, so that an empty one gets its turn too. */
static uint64_t weight(const struct op *op)
{
    return op->request.nbytes - op->cursor + 1;
}

void cut_in_turn(struct op *op)
{
    assert(op->state == OP_WAITING || op->state == OP_OFFERED || op->state == OP_PAUSED);
    struct channel *channel = op->channel;
    enum direction direction = op_direction(op);
    op->state = OP_CUTTING;
    list_remove(&op->queue_node);
    list_append(&channel->bulk[direction], &op->queue_node);
    list_append_once(&channel->session->bulk[direction], &channel->bulk_nodes[direction]);
    channel->session->backlog[direction] += weight(op);
}

static void leave_turn(struct op *op)
{
    assert(op->state == OP_CUTTING &&
           op->channel->session->backlog[op_direction(op)] >= weight(op));
    struct channel *channel = op->channel;
    enum direction direction = op_direction(op);
    list_remove(&op->queue_node);
    if (list_empty(&channel->bulk[direction]))
        list_remove(&channel->bulk_nodes[direction]);
    channel->session->backlog[direction] -= weight(op);
    op->state = OP_CUT;
}

void cut_no_more(struct op *op)
{
    if (op->state != OP_CUTTING && op->state != OP_OFFERED && op->state != OP_PAUSED)
        return;
    if (op->state == OP_CUTTING)
        leave_turn(op);
    list_remove(&op->queue_node);
    op->state = OP_CUT;
    op->missing++;
}

/* Shortens a stripe to one long run, or to short ones that follow each other at the peer. */
static uint64_t fit_to_runs(struct op *op, uint64_t nbytes)
{
    if (!op->request.runs || !nbytes)
        return nbytes;
    const struct tbr_run *runs = op->request.runs;
    const uint64_t *rows = op->request.row_bytes ? NULL : op->request.rows;
    uint64_t at = run_at_cursor(op), end = smaller(op->cursor + nbytes, op->request.nbytes);
    if (runs[at].end - op->cursor >= LONG_RUN)
        return smaller(end, runs[at].end) - op->cursor;
    for (uint64_t last = at + MOST_ROWS - 1; runs[at].end < end; at++)
        if (at == last || runs[at + 1].end - runs[at].end >= STAGED_STRIPE ||
            (rows && rows[at + 1] != rows[at] + runs[at].end - run_start(op, at)))
            return runs[at].end - op->cursor;
    return end - op->cursor;
}

/* Skips to the next row that moves, and shortens `nbytes` to the rows that follow it closely. */
static uint64_t locate_rows(struct op *op, uint64_t *nbytes)
{
    const uint64_t *rows = op->request.rows, row_bytes = op->request.row_bytes;
    uint64_t row = op->cursor / row_bytes;
    for (; rows[row] == UINT64_MAX; row++)
        op->cursor += row_bytes;
    uint64_t within = op->cursor % row_bytes, offset = rows[row] + within, run = row_bytes - within;
    uint64_t wanted = smaller(*nbytes, op->request.nbytes - op->cursor);
    while (run < wanted && rows[++row] == offset + run)
        run += row_bytes;
    *nbytes = smaller(wanted, run);
    return offset;
}

/* How many whole rows from the cursor on can share a stripe of this size. */
static uint32_t count_rows(const struct op *op, const struct link *link, uint64_t nbytes)
{
    const struct tbr_request *request = &op->request;
    /* Otherwise the peer copies them once more, which a wide row's own stripe would not need. */
    bool goes_direct = link_scatters(link, request->row_bytes) && request->opcode != TBR_ACCUMULATE;
    if (op->cursor % request->row_bytes || (!goes_direct && request->row_bytes > INLINE_PAYLOAD))
        return 0;
    nbytes = smaller(goes_direct ? nbytes : smaller(nbytes, STAGED_STRIPE),
                     request->nbytes - op->cursor);
    const uint64_t *rows = request->rows + op->cursor / request->row_bytes;
    uint64_t most = smaller(nbytes / request->row_bytes, MOST_ROWS);
    uint32_t count = 0;
    while (count < most && rows[count] != UINT64_MAX)
        count++;
    return count;
}

static struct stripe *cut_rows(struct op *op, const struct link *link, uint64_t nbytes)
{
    uint64_t run = nbytes, offset = locate_rows(op, &run), row_bytes = op->request.row_bytes;
    nbytes = fit_to_runs(op, nbytes);
    run = smaller(run, nbytes);
    uint32_t count = count_rows(op, link, nbytes);
    if (count * row_bytes <= run)
        return cut(op, offset, run);
    const uint64_t *rows = op->request.rows + op->cursor / row_bytes;
    struct stripe *stripe = cut(op, op->low, count * row_bytes);
    stripe->frame.flags |= FLAG_ROWS;
    stripe->rows = rows;
    stripe->row_count = count;
    return stripe;
}

static uint64_t remote_offset(struct op *op)
{
    if (!op->request.rows)
        return op->request.offset + op->cursor;
    uint64_t run = run_at_cursor(op);
    return op->request.rows[run] + op->cursor - run_start(op, run);
}

/* Cuts the link's next stripe. There must be a backlog in this direction, and room for a stripe. */
struct stripe *cut_next(struct link *link, enum direction direction, uint64_t nbytes)
{
    assert(link->session->backlog[direction] && !list_empty(&link->session->bulk[direction]));
    struct session *session = link->session;
    struct list *turn = session->bulk[direction].next;
    struct channel *channel = CONTAINER_OF(turn - direction, struct channel, bulk_nodes);
    struct op *op = CONTAINER_OF(channel->bulk[direction].next, struct op, queue_node);
    list_remove(turn);
    list_append(&session->bulk[direction], turn);

    if (op->request.opcode == TBR_ACCUMULATE)
        nbytes = smaller(nbytes, STAGED_STRIPE);
    uint64_t before = op->cursor, left = smaller(op->request.nbytes, op_allowance(op)) - before;
    if (left <= smaller(nbytes + LEAST_SHARE / 2, TBR_MAX_STRIPE))
        nbytes = left;
    struct stripe *stripe = op->request.rows && op->request.row_bytes
                                ? cut_rows(op, link, nbytes)
                                : cut(op, remote_offset(op), fit_to_runs(op, nbytes));
    stripe->is_small = false;
    session->backlog[direction] -= op->cursor - before;
    if (op->cursor == op->request.nbytes || op->cursor == op_allowance(op))
        leave_turn(op);
    if (op->cursor == op_allowance(op))
        op->state = OP_PAUSED;
    stripe_assign(stripe, link);
    return stripe;
}
