/* The send queue: taking requests, deciding when each may start, and completing them in order. */
#include "device.h"

#define TIMEOUT_UNIT_NS 4096u
#define LONGEST_GRACE (500 * MILLISECOND)
#define ENOUGH_TO_PACK 64

/* ---- Completing ---- */

static void complete(tbr_qp *qp, uint8_t status, bool reports)
{
    assert(qp->requester.head != qp->requester.tail && qp->device->sends_pending);
    static const uint8_t opcodes[] = {
        [TBR_WR_RDMA_WRITE] = TBR_WC_RDMA_WRITE,
        [TBR_WR_RDMA_WRITE_WITH_IMM] = TBR_WC_RDMA_WRITE,
        [TBR_WR_SEND] = TBR_WC_SEND,
        [TBR_WR_SEND_WITH_IMM] = TBR_WC_SEND,
        [TBR_WR_RDMA_READ] = TBR_WC_RDMA_READ,
        [TBR_WR_ATOMIC_CMP_AND_SWP] = TBR_WC_COMP_SWAP,
        [TBR_WR_ATOMIC_FETCH_AND_ADD] = TBR_WC_FETCH_ADD,
    };
    const struct send *send = send_at(qp, qp->requester.head++);
    qp->device->sends_pending--;
    if (reports && (status || (send->wr.send_flags & TBR_SEND_SIGNALED)))
        cq_add(qp->send_cq, qp,
               (struct tbr_wc){send->wr.wr_id, status, opcodes[send->wr.opcode],
                               .byte_len = send->nbytes},
               false);
}

static void release(tbr_qp *qp, struct send *send)
{
    if (send->loan)
        tbr_unregister(qp->device->engine, send->loan);
    free(send->pack);
    free(send->staged);
    free(send->copy);
    send->loan = 0;
    send->copy = send->pack = send->staged = NULL;
}

/* Takes all memory back from the engine. */
void requester_stop(tbr_qp *qp)
{
    struct requester *requester = &qp->requester;
    device_submit(qp->device);
    if (requester->head != requester->next)
        tbr_cancel_group(qp->channel->peer->outgoing, qp->generation);
    for (uint32_t at = requester->head; at != requester->next; at++)
        release(qp, send_at(qp, at));
}

/* Flushes the send queue. The oldest request keeps the error that it has met. */
void requester_flush(tbr_qp *qp, bool reports)
{
    struct requester *requester = &qp->requester;
    for (bool is_oldest = true; requester->head != requester->tail; is_oldest = false) {
        struct send *send = send_at(qp, requester->head);
        uint8_t status = send->status;
        release(qp, send);
        complete(qp, is_oldest && status ? status : TBR_WC_WR_FLUSH_ERR, reports);
    }
    *requester = (struct requester){requester->sends, requester->sges, requester->inline_bytes,
                                    .mask = requester->mask};
}

/* Tells the responder to serve the oldest request, though a later one may have barred the gate. */
static void vouch(tbr_qp *qp)
{
    if (qp->channel && !qp->requester.has_vouched)
        control_send(qp, (struct control){CONTROL_WRITTEN, .number = qp->requester.acknowledged});
    qp->requester.has_vouched = true;
}

static uint64_t retry_ns(const tbr_qp *qp)
{
    return ((uint64_t)TIMEOUT_UNIT_NS << qp->attr.timeout) * (qp->attr.retry_cnt + 1);
}

/* Whether to delay the failure, as a card does, which learns only by retrying that its partner has
 * left. Programs that end with a request too many in flight count on being done by then. */
static bool is_in_grace(tbr_qp *qp, const struct send *send)
{
    struct requester *requester = &qp->requester;
    bool has_left = qp->partner.is_gone || (qp->partner.generation && !send->awaits_ack);
    if (send->status != TBR_WC_RETRY_EXC_ERR || !has_left || requester->has_asked)
        return false;
    if (!requester->fails_at) {
        qp_set_deadline(qp, &requester->deadline,
                        qp->attr.timeout ? smaller(retry_ns(qp), LONGEST_GRACE) : LONGEST_GRACE);
        requester->fails_at = requester->deadline;
    }
    return os_now() < requester->fails_at;
}

static void complete_in_order(tbr_qp *qp)
{
    struct requester *requester = &qp->requester;
    while (requester->head != requester->next) {
        struct send *send = send_at(qp, requester->head);
        if (send->operations)
            return;
        if (send->awaits_ack && !send->status) {
            if (requester->is_halted)
                vouch(qp);
            return;
        }
        if (send->status) {
            if (!is_in_grace(qp, send))
                qp_fail(qp, send->status);
            return;
        }
        if (send->staged) {
            if (!list_store(qp->pd, send->wr.sg_list, 0, send->staged, send->nbytes)) {
                qp_fail(qp, send->status = TBR_WC_LOC_PROT_ERR);
                return;
            }
            requester->staged--;
        }
        if (send->staged || send->copy)
            release(qp, send);
        requester->reads -= send->wr.opcode == TBR_WR_RDMA_READ;
        requester->atomics -= is_atomic(send->wr.opcode);
        complete(qp, TBR_WC_SUCCESS, true);
    }
}

static uint8_t status_of(const tbr_qp *qp, const struct send *send, uint64_t status)
{
    if (status == TBR_MISALIGNED || (access_needed(send->wr.opcode) & ~qp->partner.access))
        return status == TBR_NO_REGION ? TBR_WC_RETRY_EXC_ERR : TBR_WC_REM_INV_REQ_ERR;
    return status == TBR_NO_RIGHT || status == TBR_OUT_OF_RANGE || status == TBR_INVALID ||
                   status == TBR_FAULT
               ? TBR_WC_REM_ACCESS_ERR
               : TBR_WC_RETRY_EXC_ERR;
}

void requester_take_completion(tbr_qp *qp, uint32_t index, uint64_t status, uint64_t value)
{
    assert(send_at(qp, index)->operations && qp->requester.operations);
    struct send *send = send_at(qp, index);
    send->operations--;
    qp->requester.operations--;
    if (send->pack) {
        release(qp, send);
        send = send_at(qp, index + (uint32_t)smaller(value, send->packed - 1u));
    }
    if (status) {
        qp->requester.is_halted = true;
        if (!send->status || send->status == TBR_WC_RETRY_EXC_ERR)
            send->status = status_of(qp, send, status);
    } else if (is_atomic(send->wr.opcode)) {
        uint8_t *result = memory_of(qp->pd, send->wr.sg_list, true);
        if (result && !try_copy(result, &value, sizeof value))
            send->status = TBR_WC_LOC_PROT_ERR;
    }
}

static struct send *oldest_unacknowledged(tbr_qp *qp)
{
    struct requester *requester = &qp->requester;
    if (requester->ack_cursor - requester->head > requester->next - requester->head)
        requester->ack_cursor = requester->head;
    while (requester->ack_cursor != requester->next &&
           !send_at(qp, requester->ack_cursor)->awaits_ack)
        requester->ack_cursor++;
    return requester->ack_cursor == requester->next ? NULL : send_at(qp, requester->ack_cursor);
}

static void refuse_oldest(tbr_qp *qp, uint8_t status)
{
    struct send *send = oldest_unacknowledged(qp);
    if (send && !send->status)
        send->status = status;
    qp->requester.is_halted |= send != NULL;
}

/* Returns false if the peer acknowledges what was never sent. */
bool requester_take_ack(tbr_qp *qp, uint32_t served, uint32_t receives, uint8_t status)
{
    struct requester *requester = &qp->requester;
    /* Control messages and envelopes overtake each other. */
    if ((int32_t)(served - requester->acknowledged) < 0)
        return true;
    requester->credit = receives;
    for (; requester->acknowledged != served; requester->acknowledged++) {
        struct send *send = oldest_unacknowledged(qp);
        if (!send)
            return false;
        send->awaits_ack = requester->has_vouched = false;
        requester->in_doubt -= requester->in_doubt > 0;
        release(qp, send);
    }
    if (status)
        refuse_oldest(qp, status == TBR_WC_RNR_RETRY_EXC_ERR || status == TBR_WC_REM_ACCESS_ERR ||
                                  status == TBR_WC_REM_INV_REQ_ERR
                              ? status
                              : TBR_WC_REM_OP_ERR);
    return true;
}

/* Fails the oldest unacknowledged message. The engine's operations go on, and may succeed. */
void requester_lose_partner(tbr_qp *qp)
{
    qp->partner.is_gone = true;
    refuse_oldest(qp, TBR_WC_RETRY_EXC_ERR);
}

static bool uses_key(const struct send *send, uint32_t key)
{
    for (uint32_t at = 0; at < send->wr.num_sge; at++)
        if (send->wr.sg_list[at].lkey == key && send->wr.sg_list[at].length)
            return send->operations || send->loan || send->staged;
    return false;
}

/* Returns whether the queue pair must fail, since the engine has memory of that region. */
bool requester_lose_key(tbr_qp *qp, uint32_t key)
{
    for (uint32_t at = qp->requester.head; at != qp->requester.next; at++) {
        if (uses_key(send_at(qp, at), key)) {
            send_at(qp, qp->requester.head)->status = TBR_WC_LOC_PROT_ERR;
            return true;
        }
    }
    return false;
}

/* ---- Starting ---- */

static bool has_partner(const tbr_qp *qp)
{
    return qp->channel && qp->partner.generation && !qp->partner.is_gone;
}

void requester_time_out(tbr_qp *qp)
{
    struct requester *requester = &qp->requester;
    if (has_partner(qp) || requester->next == requester->tail || requester->is_halted)
        return;
    send_at(qp, requester->next++)->status = TBR_WC_RETRY_EXC_ERR;
    requester->is_halted = true;
}

/* Waits for a hello. At the timeout it asks the peer, so a late hello is never taken for none. */
static void await_partner(tbr_qp *qp)
{
    struct requester *requester = &qp->requester;
    if (qp->is_unreachable) {
        requester_time_out(qp);
    } else if (!qp->channel || !qp->attr.timeout || requester->has_asked) {
        return;
    } else if (!requester->deadline) {
        qp_set_deadline(qp, &requester->deadline, retry_ns(qp));
    } else if (os_now() >= requester->deadline) {
        requester->has_asked = true;
        control_greet(qp, WANTS_HELLO | WANTS_ABSENT);
    }
}

/* Whether this, as the next request, is a write with an immediate that only the engine could
 * refuse. Its envelope then brings no data, and later requests need not wait for its ack. */
bool requester_is_sure_of(const tbr_qp *qp, const struct send *send)
{
    const struct requester *requester = &qp->requester;
    return send->wr.opcode == TBR_WR_RDMA_WRITE_WITH_IMM &&
           (!send->nbytes || send->nbytes > MOST_CARRIED) &&
           (qp->partner.access & TBR_ACCESS_REMOTE_WRITE) && !requester->in_doubt &&
           requester->announced - requester->acknowledged < requester->credit;
}

/* Whether the request must wait for earlier ones. The responder's engine keeps the order and stops
 * at an error, except after a read, which does not bar the gate, and after a message, which only
 * the responder's device carries out. */
static bool must_wait(const tbr_qp *qp, const struct send *send)
{
    const struct requester *requester = &qp->requester;
    if (is_staged(qp, send) && !(send->wr.send_flags & TBR_SEND_FENCE))
        return requester->next - requester->head != requester->staged ||
               requester->staged == MOST_STAGED;
    if (is_staged(qp, send) || requester->staged)
        return requester->next != requester->head;
    bool is_only_a_message = is_send(send->wr.opcode) ||
                             send->nbytes <= (consumes_receive(send->wr.opcode) ? MOST_CARRIED : 0);
    if (requester->in_doubt && !is_only_a_message)
        return true;
    /* The next ack may bring the credit that it lacks. */
    if (send->wr.opcode == TBR_WR_RDMA_WRITE_WITH_IMM && !is_only_a_message &&
        requester->announced != requester->acknowledged && !requester_is_sure_of(qp, send))
        return true;
    if (may_be_packed(send) && requester->operations >= FEW_OPERATIONS &&
        requester->tail - requester->next < ENOUGH_TO_PACK)
        return true;
    if (send->wr.send_flags & TBR_SEND_FENCE)
        return requester->reads || requester->atomics;
    return requester->reads && send->wr.opcode != TBR_WR_RDMA_READ;
}

/* A datagram is complete once it has left the queue. */
static void start_datagrams(tbr_qp *qp)
{
    struct requester *requester = &qp->requester;
    while (requester->next != requester->tail && !requester->is_halted) {
        struct send *send = send_at(qp, requester->next);
        if (!send->status && !datagram_send(qp, send))
            break;
        requester->next++;
        requester->is_halted = send->status;
    }
}

static void start_requests(tbr_qp *qp)
{
    struct requester *requester = &qp->requester;
    while (requester->next != requester->tail && !requester->is_halted) {
        struct send *send = send_at(qp, requester->next);
        if (!has_partner(qp)) {
            await_partner(qp);
            break;
        }
        if (must_wait(qp, send))
            break;
        requester->deadline = 0;
        requester->has_asked = false;
        uint32_t packed = issue_packed(qp);
        requester->next += packed;
        if (packed)
            continue;
        bool is_sure = requester_is_sure_of(qp, send);
        issue(qp, send, requester->next++ & requester->mask);
        requester->is_halted = send->status;
        requester->announced += send->awaits_ack;
        if (send->awaits_ack && !is_sure)
            requester->in_doubt = requester->announced - requester->acknowledged;
        requester->reads += send->wr.opcode == TBR_WR_RDMA_READ;
        requester->staged += send->staged != NULL;
        requester->atomics += is_atomic(send->wr.opcode);
    }
}

void requester_advance(tbr_qp *qp)
{
    struct requester *requester = &qp->requester;
    assert(requester->next - requester->head <= requester->tail - requester->head);
    assert(requester->tail - requester->head <= qp->cap.max_send_wr);
    complete_in_order(qp);
    (qp->type == TBR_QPT_UD ? start_datagrams : start_requests)(qp);
    if (requester->is_halted || qp->type == TBR_QPT_UD)
        complete_in_order(qp);
}

/* ---- Posting ---- */

bool requester_has_room(const tbr_qp *qp)
{
    return qp->requester.tail - qp->requester.head < qp->cap.max_send_wr;
}

static int check(const tbr_qp *qp, const struct tbr_wr *wr, uint64_t nbytes)
{
    if (qp->attr.qp_state < TBR_QPS_RTS)
        return refuse(EINVAL, "the queue pair cannot send yet; bring it to RTS first");
    if (wr->opcode > TBR_WR_ATOMIC_FETCH_AND_ADD)
        return refuse(EOPNOTSUPP, "only sends, writes, reads and the two atomics are supported");
    if (wr->opcode >= TBR_WR_RDMA_READ && qp->type == TBR_QPT_UC)
        return refuse(EINVAL, "a UC queue pair can only send and write; use IBV_QPT_RC");
    if (wr->num_sge > qp->cap.max_send_sge)
        return refuse(EINVAL, "the list is longer than the queue pair's max_send_sge");
    if (is_atomic(wr->opcode) &&
        (nbytes != sizeof(uint64_t) || wr->num_sge != 1 || wr->remote_addr % sizeof(uint64_t)))
        return refuse(EINVAL, "an atomic needs one entry of 8 bytes, and an address aligned to 8");
    if ((wr->send_flags & TBR_SEND_INLINE) && wr->opcode < TBR_WR_RDMA_READ &&
        nbytes > qp->cap.max_inline_data)
        return refuse(EINVAL, "the data is longer than the queue pair's max_inline_data");
    return requester_has_room(qp)
               ? 0
               : refuse(ENOMEM,
                        "the send queue is full; wait for completions, or raise max_send_wr");
}

/* Copies the request's list. Inline data becomes one entry, which points at our copy. */
static void keep_list(tbr_qp *qp, struct send *send, uint32_t index)
{
    struct tbr_wr *wr = &send->wr;
    struct tbr_sge *sges = qp->requester.sges + (size_t)index * qp->cap.max_send_sge;
    if (wr->send_flags & TBR_SEND_INLINE) {
        uint8_t *copy = qp->requester.inline_bytes + (size_t)index * qp->cap.max_inline_data;
        *sges = (struct tbr_sge){.addr = (uintptr_t)copy};
        for (uint32_t at = 0; at < wr->num_sge; sges->length += wr->sg_list[at++].length)
            if (wr->sg_list[at].length)
                memcpy(copy + sges->length, (void *)(uintptr_t)wr->sg_list[at].addr,
                       wr->sg_list[at].length);
        wr->num_sge = 1;
    } else {
        for (uint32_t at = 0; at < wr->num_sge; at++)
            sges[at] = wr->sg_list[at];
    }
    wr->sg_list = sges;
}

int requester_append(tbr_qp *qp, const struct tbr_wr *wr)
{
    uint64_t nbytes = wr->num_sge <= TBR_MAX_SGE ? length_of(wr->sg_list, wr->num_sge) : 0;
    int error = check(qp, wr, nbytes);
    if (error)
        return error;
    uint32_t index = qp->requester.tail++ & qp->requester.mask;
    struct send *send = &qp->requester.sends[index];
    *send = (struct send){.wr = *wr, .nbytes = (uint32_t)smaller(nbytes, UINT32_MAX)};
    send->wr.send_flags |= qp->signals_all ? TBR_SEND_SIGNALED : 0;
    if (wr->opcode >= TBR_WR_RDMA_READ)
        send->wr.send_flags &= ~(uint32_t)TBR_SEND_INLINE;
    keep_list(qp, send, index);
    send->is_uncached = list_is_uncached(qp->pd, send->wr.sg_list, send->wr.num_sge);
    qp->device->sends_pending++;
    if (qp->attr.qp_state == TBR_QPS_ERR)
        requester_flush(qp, true);
    qp_schedule(qp);
    return 0;
}

int requester_post(tbr_qp *qp, const struct tbr_wr *wr)
{
    return qp->type != TBR_QPT_UD
               ? requester_append(qp, wr)
               : refuse(EINVAL, "a datagram needs an address handle, a queue pair and a Q_Key");
}

int tbr_qp_post_send(tbr_qp *qp, const struct tbr_wr *requests, unsigned count, unsigned *posted)
{
    int error = 0;
    device_lock(qp->device);
    responder_note_post(qp);
    for (*posted = 0; *posted < count && !(error = requester_post(qp, &requests[*posted]));)
        ++*posted;
    device_unlock(qp->device);
    return error;
}
