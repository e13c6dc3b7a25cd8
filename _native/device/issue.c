/* Turning one request of the send queue into the engine's operations and messages. */
#include "device.h"

static uint8_t *local_of(const tbr_qp *qp, const struct send *send, uint32_t at)
{
    const struct tbr_sge *sge = &send->wr.sg_list[at];
    return send->wr.send_flags & TBR_SEND_INLINE ? (uint8_t *)(uintptr_t)sge->addr
                                                 : memory_of(qp->pd, sge, false);
}

/* Adds an engine's operation, which takes effect after all earlier ones of the queue pair. */
static struct tbr_request *add_operation(tbr_qp *qp, struct send *send, uint32_t index,
                                         uint8_t opcode)
{
    assert(qp->channel && qp->generation >= FIRST_GENERATION && send->operations < UINT16_MAX);
    struct tbr_request *request =
        device_request(qp->device, qp->channel->peer->outgoing, opcode,
                       CHANNEL_OF(qp->partner.channel), (uint64_t)qp->generation << 32 | index);
    request->flags = qp->requester.operations < FEW_OPERATIONS ? TBR_FENCE | TBR_PROMPT : TBR_FENCE;
    request->flags |=
        send->is_uncached && opcode == TBR_WRITE ? TBR_WATCHED | TBR_UNCACHED : TBR_WATCHED;
    request->group = qp->generation;
    request->key = (uint64_t)qp->partner.generation << 32 | send->wr.rkey;
    request->offset = send->wr.remote_addr;
    send->operations++;
    qp->requester.operations++;
    return request;
}

/* Moves the request's bytes from `start` on. */
static void move(tbr_qp *qp, struct send *send, uint32_t index, uint8_t opcode, uint32_t start,
                 uint8_t *local, uint32_t nbytes)
{
    struct tbr_request *request = add_operation(qp, send, index, opcode);
    request->local = local;
    request->nbytes = nbytes;
    request->offset = address_plus(send->wr.remote_addr, start);
    request->beyond = send->nbytes - start - nbytes;
}

/* Reads into the list. Stripes land in any order, so a large read's tail goes apart, and last. */
static void read_list(tbr_qp *qp, struct send *send, uint32_t index)
{
    for (uint32_t at = 0, done = 0; done < send->nbytes; done += send->wr.sg_list[at++].length) {
        uint32_t length = send->wr.sg_list[at].length;
        uint32_t tail = done + length == send->nbytes && length > TBR_ONE_STRIPE ? TAIL_BYTES : 0;
        uint8_t *local = length ? local_of(qp, send, at) : NULL;
        if (length)
            move(qp, send, index, TBR_READ, done, local, length - tail);
        if (tail)
            move(qp, send, index, TBR_READ, done + length - tail, local + length - tail, tail);
    }
}

/* Writes one range, as operations whose stripes the engine keeps in order. It cuts at multiples of
 * a word from the start, so what it may cut must start on one. */
static void write_run(tbr_qp *qp, struct send *send, uint32_t index, uint32_t start, uint8_t *local,
                      uint32_t nbytes)
{
    uint32_t lead = (uint32_t)(-(send->wr.remote_addr + start) % sizeof(uint64_t));
    for (uint32_t done = 0, step; done < nbytes; done += step) {
        step = !done && lead && nbytes > TBR_ONE_STRIPE
                   ? lead
                   : (uint32_t)smaller(nbytes - done, TBR_ORDERED_BYTES);
        move(qp, send, index, TBR_WRITE, start + done, local + done, step);
    }
}

/* Writes the first `end` bytes. A small list is gathered, so that no word is split between entries.
 */
static void write_list(tbr_qp *qp, struct send *send, uint32_t index, uint32_t end)
{
    if (send->wr.num_sge == 1 || send->nbytes > MOST_CARRIED) {
        for (uint32_t at = 0, done = 0, length; done < end; at++, done += length)
            if ((length = (uint32_t)smaller(send->wr.sg_list[at].length, end - done)))
                write_run(qp, send, index, done, local_of(qp, send, at), length);
    } else if ((send->copy = malloc(send->nbytes))) {
        send_gather(qp, send, send->copy, send->nbytes);
        write_run(qp, send, index, 0, send->copy, end);
    } else {
        send->status = TBR_WC_GENERAL_ERR;
    }
}

/* Reads into private memory. All that is pending is other such reads, so it needs no fence. */
static void stage(tbr_qp *qp, struct send *send, uint32_t index)
{
    if (!(send->staged = malloc(send->nbytes))) {
        send->status = TBR_WC_GENERAL_ERR;
        return;
    }
    struct tbr_request *request = add_operation(qp, send, index, TBR_READ);
    request->flags &= (uint8_t)~(TBR_FENCE | TBR_WATCHED);
    request->local = send->staged;
    request->nbytes = send->nbytes;
}

/* Lets the responder, and no other peer, read the whole message under one key. */
static bool lend(tbr_qp *qp, struct send *send)
{
    tbr_device *device = qp->device;
    uint64_t key = scramble(scramble(++device->last_loan) ^ device->secret[0]) | 1, offset = 0;
    bool is_whole = send->wr.num_sge == 1;
    unsigned rights = TBR_MAY_READ | (send->is_uncached ? TBR_IS_UNCACHED : 0u);
    if (tbr_register(device->engine, key, is_whole ? local_of(qp, send, 0) : NULL, send->nbytes, 0,
                     is_whole ? rights : rights | TBR_IN_PARTS, qp->channel->peer->outgoing))
        return false;
    send->loan = key;
    for (uint32_t at = 0; !is_whole && at < send->wr.num_sge;
         offset += send->wr.sg_list[at++].length)
        if (tbr_map(device->engine, key, offset, send->wr.sg_list[at].length,
                    local_of(qp, send, at)))
            return false;
    return true;
}

bool send_gather(const tbr_qp *qp, const struct send *send, uint8_t *target, size_t nbytes)
{
    for (uint32_t at = send->wr.num_sge; nbytes;) {
        size_t length = send->wr.sg_list[--at].length, taken = smaller(length, nbytes);
        nbytes -= taken;
        if (taken && !(send->is_uncached ? try_copy_uncached : try_copy)(
                         target + nbytes, local_of(qp, send, at) + length - taken, taken))
            return false;
    }
    return true;
}

static void announce(tbr_qp *qp, struct send *send, uint32_t index)
{
    uint32_t carried = send->nbytes > MOST_CARRIED ? TAIL_BYTES : send->nbytes;
    if (!is_send(send->wr.opcode) && carried < send->nbytes) {
        carried += (uint32_t)((send->wr.remote_addr + send->nbytes) % sizeof(uint64_t));
        carried = requester_is_sure_of(qp, send) ? 0 : carried;
        write_list(qp, send, index, send->nbytes - carried);
    } else if (carried < send->nbytes && !lend(qp, send)) {
        send->status = TBR_WC_GENERAL_ERR;
        return;
    }
    struct envelope *envelope = peer_send(
        qp->channel->peer, qp->partner.channel, qp->generation, sizeof *envelope + carried,
        qp->requester.announced - qp->requester.acknowledged >= FEW_OPERATIONS);
    send->awaits_ack = true;
    if (!envelope)
        return;
    *envelope = (struct envelope){
        .to_generation = qp->partner.generation,
        .from_generation = qp->generation,
        .nbytes = send->nbytes,
        .imm_data = send->wr.imm_data,
        .key = is_send(send->wr.opcode) ? send->loan : send->wr.rkey,
        .address = address_plus(send->wr.remote_addr, send->nbytes - carried),
        .opcode = (uint8_t)send->wr.opcode,
        .is_solicited = (send->wr.send_flags & TBR_SEND_SOLICITED) != 0,
        .rnr_retry = qp->type == TBR_QPT_UC ? RETRY_FOR_EVER : (uint8_t)qp->attr.rnr_retry,
    };
    /* On a fault the envelope is queued already, so it is blanked, and no generation takes it. */
    if (!send_gather(qp, send, (uint8_t *)(envelope + 1), carried)) {
        memset(envelope, 0, sizeof *envelope + carried);
        send->status = TBR_WC_LOC_PROT_ERR;
        send->awaits_ack = false;
    } else {
        responder_enclose_ack(qp, envelope);
    }
}

bool send_is_usable(const tbr_qp *qp, const struct send *send)
{
    const struct tbr_wr *wr = &send->wr;
    return (wr->send_flags & TBR_SEND_INLINE) ||
           list_is_usable(qp->pd, wr->sg_list, wr->num_sge, wr->opcode >= TBR_WR_RDMA_READ);
}

void issue(tbr_qp *qp, struct send *send, uint32_t index)
{
    const struct tbr_wr *wr = &send->wr;
    if (send->nbytes > TBR_MAX_MESSAGE) {
        send->status = TBR_WC_LOC_LEN_ERR;
    } else if (!send_is_usable(qp, send)) {
        send->status = TBR_WC_LOC_PROT_ERR;
    } else if (is_atomic(wr->opcode)) {
        bool swaps = wr->opcode == TBR_WR_ATOMIC_CMP_AND_SWP;
        struct tbr_request *request =
            add_operation(qp, send, index, swaps ? TBR_COMPARE_SWAP : TBR_FETCH_ADD);
        request->operand = swaps ? wr->swap : wr->compare_add;
        request->expected = wr->compare_add;
    } else if (consumes_receive(wr->opcode) || !send->nbytes) {
        /* An empty write or read has no key to check, but still needs a responder. */
        announce(qp, send, index);
    } else if (is_staged(qp, send)) {
        stage(qp, send, index);
    } else if (wr->opcode == TBR_WR_RDMA_READ) {
        read_list(qp, send, index);
    } else {
        write_list(qp, send, index, send->nbytes);
    }
}

uint32_t issue_packed(tbr_qp *qp)
{
    const struct requester *requester = &qp->requester;
    struct send *first = send_at(qp, requester->next);
    uint32_t waiting = requester->tail - requester->next, count = 0;
    uint8_t *pack = waiting > 1 && may_be_packed(first) ? malloc(TBR_ONE_STRIPE) : NULL;
    size_t used = 0;
    for (; pack && count < waiting; count++) {
        const struct send *send = send_at(qp, requester->next + count);
        struct tbr_packed_write write = {send->wr.remote_addr, send->nbytes};
        size_t size = sizeof write + ((write.nbytes + 7) & ~UINT64_C(7));
        const uint8_t *local = may_be_packed(send) ? local_of(qp, send, 0) : NULL;
        if (!local || send->wr.rkey != first->wr.rkey || used + size > TBR_ONE_STRIPE)
            break;
        memset(pack + used + size - 8, 0, 8);
        memcpy(pack + used, &write, sizeof write);
        if (!try_copy(pack + used + sizeof write, local, write.nbytes))
            break;
        used += size;
    }
    if (!count) {
        free(pack);
        return 0;
    }
    struct tbr_request *request =
        add_operation(qp, first, requester->next & requester->mask, TBR_WRITE_PACKED);
    request->local = first->pack = pack;
    request->nbytes = used;
    first->packed = (uint16_t)count;
    return count;
}
