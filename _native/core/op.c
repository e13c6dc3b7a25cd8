/* The life of an operation.
 *
 * It is reported when its buffer is free, and ends when the peer can no longer act on it. Mostly
 * the two coincide. A cancelled one is reported at once, but keeps its place in the channel's order
 * until its stripes are settled: otherwise one of them could land on top of a later write. */
#include <stdlib.h>

#include "reduce.h"
#include "session.h"

/* Also measures the remote range, if the runs are the rows. */
static bool check_runs(struct op *op, size_t element_bytes)
{
    const struct tbr_request *request = &op->request;
    const uint64_t *rows = request->row_bytes ? NULL : request->rows;
    op->low = UINT64_MAX;
    for (uint64_t at = 0, start = 0; start < request->nbytes; start = request->runs[at++].end) {
        uint64_t end = request->runs[at].end;
        if (end <= start || end > request->nbytes || end % element_bytes ||
            (rows && rows[at] >= UINT64_MAX - (end - start)))
            return false;
        op->low = rows ? smaller(op->low, rows[at]) : op->low;
        op->high = rows ? larger(op->high, rows[at] + end - start) : op->high;
    }
    return request->opcode == TBR_READ || request->opcode == TBR_SEND ||
           request->opcode == TBR_WRITE || request->opcode == TBR_ACCUMULATE;
}

static bool measure_rows(struct op *op)
{
    const struct tbr_request *request = &op->request;
    if (!request->row_bytes && request->runs)
        return true;
    if (!request->row_bytes || request->nbytes % request->row_bytes)
        return false;
    uint64_t count = request->nbytes / request->row_bytes;
    op->low = UINT64_MAX;
    for (uint64_t row = 0; row < count; row++) {
        uint64_t offset = request->rows[row];
        if (offset == UINT64_MAX && row + 1 < count)
            continue;
        if (offset > UINT64_MAX - request->row_bytes)
            return false;
        op->low = smaller(op->low, offset);
        op->high = larger(op->high, offset + request->row_bytes);
    }
    return true;
}

static bool prepare(struct op *op)
{
    struct tbr_request *request = &op->request;
    if (request->opcode == TBR_FETCH_ADD || request->opcode == TBR_COMPARE_SWAP) {
        op->body[0] = request->operand;
        op->body[1] = request->expected;
        request->local = op->body;
        request->nbytes = sizeof(uint64_t);
        request->flags |= TBR_FENCE;
    }
    bool accumulates = request->opcode == TBR_ACCUMULATE;
    bool stores = accumulates || request->opcode == TBR_WRITE;
    if (request->opcode > TBR_WRITE_PACKED || request->channel >= TBR_CHANNELS ||
        (request->nbytes && !request->local && !request->runs) ||
        (!stores && (request->flags & TBR_NOTIFY)) ||
        (!stores && request->opcode != TBR_READ && request->rows))
        return false;
    size_t element_bytes = accumulates ? reduction_element_bytes(request->reduction) : 1;
    if (!element_bytes || ((request->nbytes | request->row_bytes) & (element_bytes - 1)))
        return false;
    if (request->runs && !check_runs(op, element_bytes))
        return false;
    if (request->opcode == TBR_WRITE_PACKED) {
        op->high = UINT64_MAX;
        return request->nbytes <= INLINE_PAYLOAD;
    }
    if (request->rows) {
        request->offset = UINT64_MAX;
        if (request->nbytes)
            return measure_rows(op);
        request->rows = NULL;
    }
    op->low = request->offset;
    op->high = request->offset + request->nbytes;
    return op->high >= op->low;
}

static struct op *initialise(struct op *op, const struct tbr_request *request)
{
    *op = (struct op){.request = *request};
    atomic_init(&op->owners, 1);
    list_init(&op->queue_node);
    list_init(&op->active_node);
    op->status = prepare(op) ? TBR_OK : TBR_INVALID;
    return op;
}

struct op *op_new(const struct tbr_request *request)
{
    struct op *op = malloc(sizeof *op);
    return op ? initialise(op, request) : NULL;
}

struct op *op_renew(struct op *op, const struct tbr_request *request)
{
    if (atomic_load_explicit(&op->owners, memory_order_acquire) == 1)
        return initialise(op, request);
    op_release(op);
    return NULL;
}

void op_release(struct op *op)
{
    assert(op->owners == 1 || op->owners == 2);
    if (atomic_fetch_sub_explicit(&op->owners, 1, memory_order_acq_rel) == 1)
        free(op);
}

void op_report(struct session *session, struct op *op)
{
    if (op->reported)
        return;
    op->reported = true;
    session->host.report(session->host.context, op);
}

void op_enlist(struct op *op, struct channel *channel, struct list *queue)
{
    assert(op->state == OP_NEW && list_empty(&op->queue_node));
    atomic_store_explicit(&op->owners, 2, memory_order_relaxed);
    op->state = OP_WAITING;
    op->channel = channel;
    op->index = channel->next_index++;
    list_append(queue, &op->queue_node);
    list_append(&channel->session->live, &op->live_node);
    channel_schedule(channel);
}

/* Drops one hold. May free the operation. */
void op_let_go(struct session *session, struct op *op)
{
    assert(op->holds);
    if (--op->holds == 0 && op->state == OP_ENDED) {
        op_report(session, op);
        op_release(op);
    }
}

static void detach_from_rails(struct op *op)
{
    struct session *session = op->channel->session;
    for (unsigned at = 0; at < session->link_count; at++)
        link_tx_detach(session->links[at], op, NULL);
}

static void leave_write(struct op *notification)
{
    struct op *write = notification->partner;
    notification->partner = write->partner = NULL;
    /* If the peer dropped the notification because the write failed, the write's answer says why.
     */
    if (!write->status && !write->reported && notification->status != TBR_CANCELLED)
        write->status = notification->status;
    op_let_go(notification->channel->session, write);
}

void op_end(struct op *op)
{
    assert(op->state != OP_NEW && op->state != OP_ENDED && !op->unsettled);
    struct channel *channel = op->channel;
    op->state = OP_ENDED;
    op->holds++;
    list_remove(&op->queue_node);
    list_remove(&op->live_node);
    channel_retire(channel, op);
    if (op->partner && op->is_notification)
        leave_write(op);
    else if (op->partner && op->status && op->partner->state <= OP_OFFERED)
        op_abandon(op->partner, op->status);
    /* A second copy of a stripe may be stuck in the batch of a stalled rail. */
    if (op->holds > 1)
        detach_from_rails(op);
    op_let_go(channel->session, op);
}

static void end_if_settled(struct op *op)
{
    if (op->unsettled)
        return;
    if (op->request.opcode == TBR_SEND)
        send_queue_message_settled(op);
    else if (op->state == OP_CUT)
        op_end(op);
}

void op_stripe_settled(struct op *op, const struct frame *frame, int status, uint64_t value)
{
    assert(op->unsettled && op->state != OP_ENDED);
    op->unsettled--;
    if (frame->type == FRAME_MESSAGE && !status)
        op->missing--;
    if (!op->reported)
        op->value = value;
    if (status && !op->status) {
        op->status = status;
        cut_no_more(op);
    }
    end_if_settled(op);
}

/* A read changes nothing at the peer, so its stripes need no answer. */
static void forget_reads(struct session *session, struct op *op)
{
    uint64_t end = session->next_sequence;
    for (uint64_t sequence = session->oldest_sequence; sequence < end; sequence++) {
        struct stripe *stripe = stripe_find(session, sequence);
        if (stripe && stripe->op == op)
            stripe_settle(session, stripe, op->status, 0);
    }
}

/* Gives up the operation and reports it now. If it is moving, the session must be quiet. */
void op_abandon(struct op *op, int status)
{
    assert(status != TBR_OK);
    struct session *session = op->channel->session;
    op->holds++;
    if (!op->status)
        op->status = status;
    if (op->partner && !op->is_notification)
        op_abandon(op->partner, status);
    else if (op->partner)
        leave_write(op);
    if (op->state == OP_WAITING) {
        op_end(op);
    } else if (op->state != OP_ENDED) {
        cut_no_more(op);
        if (op->request.opcode == TBR_READ && op->unsettled)
            forget_reads(session, op);
        else
            end_if_settled(op);
    }
    detach_from_rails(op);
    op_report(session, op);
    op_let_go(session, op);
}
