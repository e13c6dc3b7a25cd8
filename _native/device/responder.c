/* The partner's requests that consume a receive. A large send is read from the requester's memory
 * into the posted buffers, so no data waits here for a receive. */
#include "device.h"

/* A post this soon after a request is its reply. */
#define REPLY_TIME (40 * MICROSECOND)
#define REPLIES_FOR_TRUST 2

void responder_flush(tbr_qp *qp, bool reports)
{
    receives_flush(qp, reports);
    qp->responder = (struct responder){.claimed = qp->responder.claimed};
}

/* Gives up the request that it is serving. */
void responder_stop(tbr_qp *qp)
{
    struct responder *responder = &qp->responder;
    device_submit(qp->device);
    if (responder->fetches)
        tbr_cancel_group(qp->channel->peer->incoming, fetch_group(qp));
    responder->abandoned += responder->fetches;
    responder->fetches = 0;
    responder->has_fetched = false;
    responder->deadline = 0;
}

/* Acknowledges what was served. A status refuses the next request, and discards all later ones. */
void responder_acknowledge(tbr_qp *qp, uint8_t status)
{
    struct responder *responder = &qp->responder;
    if (qp->channel && (status || responder->served != responder->acknowledged))
        control_send(qp,
                     (struct control){CONTROL_ACK, .status = status, .number = responder->served,
                                      .receives = status ? 0 : receives_credit(qp)});
    responder->acknowledged = responder->served;
    responder->is_deaf |= status != 0;
}

/* Puts a due ack into the envelope, unless that could be held up: the partner may be waiting. */
void responder_enclose_ack(tbr_qp *qp, struct envelope *envelope)
{
    struct responder *responder = &qp->responder;
    const struct requester *requester = &qp->requester;
    if (responder->served == responder->acknowledged || requester->operations ||
        requester->announced != requester->acknowledged)
        return;
    envelope->has_ack = responder->has_enclosed_ack = true;
    envelope->served = responder->acknowledged = responder->served;
    envelope->receives = receives_credit(qp);
}

/* An ack that leaves with the reply saves a packet. But one that waits in vain delays the partner's
 * completion, so the caller must first have shown that it replies. */
bool responder_acknowledge_if_due(tbr_qp *qp)
{
    const struct responder *responder = &qp->responder;
    if (responder->served - responder->acknowledged == 1 && responder->served_at &&
        responder->replies == REPLIES_FOR_TRUST && qp->device->has_lease &&
        os_now() < responder->served_at + REPLY_TIME)
        return false;
    responder_acknowledge(qp, TBR_WC_SUCCESS);
    return true;
}

void responder_note_post(tbr_qp *qp)
{
    struct responder *responder = &qp->responder;
    if (!responder->served_at)
        return;
    bool is_reply = os_now() < responder->served_at + REPLY_TIME;
    responder->replies =
        is_reply ? (unsigned)smaller(responder->replies + 1, REPLIES_FOR_TRUST) : 0;
    responder->served_at = 0;
}

static enum reception reject(tbr_qp *qp, uint8_t here, uint8_t there)
{
    responder_acknowledge(qp, there);
    if (here)
        receives_complete(qp, (struct tbr_wc){.status = here, .opcode = TBR_WC_RECV}, false);
    else
        qp_alarm_for(qp, there);
    qp_fail(qp, TBR_WC_SUCCESS);
    return TAKEN;
}

/* Returns whether the queue pair must fail, since the engine is storing into that region. */
bool responder_lose_key(tbr_qp *qp, uint32_t key)
{
    const struct receive *receive = qp->responder.claimed;
    for (uint32_t at = 0; qp->responder.fetches && at < receive->num_sge; at++) {
        if (receive->sges[at].lkey == key) {
            responder_stop(qp);
            reject(qp, TBR_WC_LOC_PROT_ERR, TBR_WC_REM_OP_ERR);
            return true;
        }
    }
    return false;
}

/* ---- Serving ---- */

/* The encoding of min_rnr_timer: 10 µs, then from 20 µs in steps of 2, 3, 4, 6, 8, and 0 last. */
static uint64_t rnr_pause_ns(uint32_t code)
{
    code = code ? code : 32;
    return 10 * MICROSECOND * (code == 1 ? 1 : (2 + code % 2) << (code / 2 - 1));
}

static enum reception await_receive(tbr_qp *qp, unsigned retries)
{
    struct responder *responder = &qp->responder;
    if (retries == RETRY_FOR_EVER)
        return NOT_YET;
    if (!responder->deadline)
        qp_set_deadline(qp, &responder->deadline, retries * rnr_pause_ns(qp->attr.min_rnr_timer));
    if (os_now() < responder->deadline)
        return NOT_YET;
    responder->deadline = 0;
    responder_acknowledge(qp, TBR_WC_RNR_RETRY_EXC_ERR);
    return TAKEN;
}

static void fetch(tbr_qp *qp, const struct tbr_sge *sges, uint64_t key, uint64_t nbytes)
{
    for (uint64_t offset = 0; offset < nbytes; offset += sges++->length) {
        struct tbr_request *request = device_request(
            qp->device, qp->channel->peer->incoming, TBR_READ,
            FETCH_CHANNEL_OF(qp->channel->number), (uint64_t)qp->generation << 32 | FETCH);
        request->flags = TBR_PROMPT | TBR_WATCHED;
        request->group = fetch_group(qp);
        request->local = memory_of(qp->receives->pd, sges, true);
        request->nbytes = smaller(sges->length, nbytes - offset);
        request->key = key;
        request->offset = offset;
        qp->responder.fetches++;
    }
}

void responder_take_completion(tbr_qp *qp, uint64_t status)
{
    assert(qp->responder.abandoned || qp->responder.fetches);
    struct responder *responder = &qp->responder;
    if (responder->abandoned) {
        responder->abandoned--;
        return;
    }
    responder->has_fetched = !--responder->fetches;
    /* The requester has given the send up. */
    if (status) {
        responder_stop(qp);
        responder_acknowledge(qp, TBR_WC_REM_OP_ERR);
    }
}

static enum reception land_send(tbr_qp *qp, const struct envelope *envelope, size_t carried)
{
    struct tbr_sge sges[TBR_MAX_SGE];
    const struct receive *receive = qp->responder.claimed;
    const tbr_pd *pd = qp->receives->pd;
    if (envelope->nbytes > length_of(receive->sges, receive->num_sge))
        return reject(qp, TBR_WC_LOC_LEN_ERR, TBR_WC_REM_INV_REQ_ERR);
    if (!list_is_usable(pd, sges, list_cut(receive->sges, envelope->nbytes, sges), true))
        return reject(qp, TBR_WC_LOC_PROT_ERR, TBR_WC_REM_OP_ERR);
    if (carried < envelope->nbytes && !qp->responder.has_fetched) {
        fetch(qp, sges, envelope->key, envelope->nbytes - carried);
        return NOT_YET;
    }
    qp->responder.has_fetched = false;
    if (!list_store(pd, sges, envelope->nbytes - carried, (const uint8_t *)(envelope + 1), carried))
        return reject(qp, TBR_WC_LOC_PROT_ERR, TBR_WC_REM_OP_ERR);
    return TAKEN;
}

static enum reception land_write(tbr_qp *qp, const struct envelope *envelope, size_t carried)
{
    uint64_t key = (uint64_t)qp->generation << 32 | (uint32_t)envelope->key;
    if (carried && tbr_store_for_peer(qp->channel->peer->incoming, key, envelope->address,
                                      envelope + 1, carried))
        return reject(qp, TBR_WC_REM_ACCESS_ERR, TBR_WC_REM_ACCESS_ERR);
    return TAKEN;
}

static enum reception serve(tbr_qp *qp, const struct envelope *envelope, size_t carried)
{
    struct responder *responder = &qp->responder;
    bool has_imm =
        envelope->opcode == TBR_WR_SEND_WITH_IMM || envelope->opcode == TBR_WR_RDMA_WRITE_WITH_IMM;
    if (access_needed(envelope->opcode) & ~qp->attr.qp_access_flags)
        return reject(qp, 0, TBR_WC_REM_INV_REQ_ERR);
    if (consumes_receive(envelope->opcode)) {
        if (!receives_claim(qp))
            return await_receive(qp, envelope->rnr_retry);
        responder->deadline = 0;
        enum reception reception = is_send(envelope->opcode) ? land_send(qp, envelope, carried)
                                                             : land_write(qp, envelope, carried);
        if (reception != TAKEN || !qp->generation)
            return reception;
        receives_complete(
            qp,
            (struct tbr_wc){
                .opcode = is_send(envelope->opcode) ? TBR_WC_RECV : TBR_WC_RECV_RDMA_WITH_IMM,
                .byte_len = envelope->nbytes,
                .imm_data = has_imm ? envelope->imm_data : 0,
                .src_qp = qp->attr.dest_qp_num,
                .wc_flags = has_imm ? TBR_WC_WITH_IMM : 0,
            },
            envelope->is_solicited);
    }
    responder->served++;
    responder->replies = responder->served_at ? 0 : responder->replies;
    responder->served_at = os_now();
    responder->is_vouched_for = false;
    return TAKEN;
}

enum reception responder_take(tbr_qp *qp, const uint8_t *bytes, size_t nbytes)
{
    const struct envelope *envelope = (const void *)bytes;
    if (nbytes < sizeof *envelope || nbytes - sizeof *envelope > envelope->nbytes ||
        envelope->opcode > TBR_WR_RDMA_READ || envelope->rnr_retry > RETRY_FOR_EVER)
        return MALFORMED;
    if (envelope->to_generation != qp->generation)
        return TAKEN;
    /* It may have overtaken its sender's hello. */
    if (envelope->from_generation != qp->partner.generation)
        return envelope->from_generation > qp->partner.generation ? NOT_YET : TAKEN;
    if (envelope->has_ack && !qp->partner.is_gone &&
        !requester_take_ack(qp, envelope->served, envelope->receives, TBR_WC_SUCCESS))
        return MALFORMED;
    if (qp->responder.fetches || qp->responder.abandoned || qp->is_doomed)
        return NOT_YET;
    if (qp->responder.is_deaf)
        return TAKEN;
    /* Behind a barred gate, wait: only the requester knows whether the refused store came first. It
     * then says goodbye, and otherwise vouches for this request. */
    if (!qp->responder.is_vouched_for &&
        !tbr_gate_is_open(qp->channel->peer->incoming, qp->generation))
        return NOT_YET;
    return serve(qp, envelope, nbytes - sizeof *envelope);
}
