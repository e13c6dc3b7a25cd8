/* The life of an operation.
 *
 * It is reported when its buffer is free, and ends when the peer can no longer act on it. Mostly
 * the two coincide. A cancelled one is reported at once, but keeps its place in the channel's order
 * until its stripes are settled: otherwise one of them could land on top of a later write. */
#include <stdlib.h>

#include "reduce.h"
#include "session.h"

/* Checks the runs, and if they are the rows, also measures the remote range. */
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
        op->run = request->opcode == TBR_RECEIVE ? at + 1 : 0;
    }
    return request->opcode == TBR_READ || request->opcode == TBR_SEND ||
           request->opcode == TBR_WRITE || request->opcode == TBR_ACCUMULATE ||
           request->opcode == TBR_RECEIVE;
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
    if (request->runs ? !check_runs(op, element_bytes) : request->pace != NULL)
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

static void halt_if_refused(struct op *op)
{
    if (op->status && op->status < TBR_CANCELLED && (op->request.flags & TBR_HALTS) &&
        !opcode_receives(op->request.opcode) && !op->has_halted) {
        op->has_halted = true;
        op->channel->halts++;
    }
}

void op_report(struct session *session, struct op *op)
{
    if (op->reported)
        return;
    halt_if_refused(op);
    op->value = op->has_halted ? 1 : op->value;
    op->reported = true;
    if (op->request.pace)
        op->request.pace->operation = NULL;
    op->request.pace = NULL;
    session->host.report(session->host.context, op);
}

void op_enlist(struct op *op, struct channel *channel, struct list *queue)
{
    assert(op->state == OP_NEW && list_empty(&op->queue_node));
    atomic_store_explicit(&op->owners, 2, memory_order_relaxed);
    op->state = OP_WAITING;
    if (op->request.pace)
        op->request.pace->operation = op;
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
    if (!write->status && !write->reported)
        write->status = notification->status;
    op_let_go(notification->channel->session, write);
}

void op_end(struct op *op)
{
    assert(op->state != OP_NEW && op->state != OP_ENDED && !op->unsettled);
    struct channel *channel = op->channel;
    op->state = OP_ENDED;
    halt_if_refused(op);
    op->holds++;
    list_remove(&op->queue_node);
    list_remove(&op->live_node);
    channel_retire(channel, op);
    if (op->partner && op->is_notification)
        leave_write(op);
    else if (op->partner && op->status)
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
    /* A message that was turned away goes again. */
    if (frame->type == FRAME_MESSAGE && status == TBR_CANCELLED)
        status = TBR_OK;
    if (status && !op->status) {
        op->status = status;
        cut_no_more(op);
    }
    end_if_settled(op);
}

/* Continues an operation after its host has raised the allowance of its pace. */
void op_go_on(struct op *op)
{
    if (op->state == OP_WAITING) {
        channel_schedule(op->channel);
    } else if (op->state == OP_PAUSED &&
               op->cursor < smaller(op->request.nbytes, op_allowance(op))) {
        cut_in_turn(op);
    } else if (op->state == OP_PAUSED && op_allowance(op) > op->request.nbytes) {
        op->state = OP_CUT;
        end_if_settled(op);
    }
}

/* How many of its first bytes no stripe needs any more. It must have runs. */
uint64_t op_settled_bytes(const struct op *op)
{
    struct session *session = op->channel->session;
    uint64_t nbytes = op->status ? 0 : op->cursor;
    for (uint64_t at = session->oldest_sequence; op->unsettled && at < session->next_sequence;
         at++) {
        const struct stripe *stripe = stripe_find(session, at);
        if (stripe && stripe->op == op)
            nbytes = smaller(nbytes, stripe->cursor);
    }
    return nbytes;
}

/* Retires the operation's read stripes, so that their answers cannot land in the buffer. */
static void retire_reads(struct session *session, struct op *op)
{
    uint64_t end = session->next_sequence;
    for (uint64_t sequence = session->oldest_sequence; sequence < end; sequence++) {
        struct stripe *stripe = stripe_find(session, sequence);
        if (stripe && stripe->op == op && stripe->frame.type == FRAME_READ)
            stripe_retire_read(session, stripe, op->status);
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
            retire_reads(session, op);
        else
            end_if_settled(op);
    }
    detach_from_rails(op);
    op_report(session, op);
    op_let_go(session, op);
}
