/* Notes, by which two queue pairs find each other, acknowledge sends, and part. */
#include "device.h"

static void send_to(struct peer *peer, struct note note)
{
    void *bytes = peer_send(peer, 0, 0, sizeof note, false);
    if (bytes)
        memcpy(bytes, &note, sizeof note);
}

void note_send(tbr_qp *qp, struct note note)
{
    note.to_qp = qp->attr.dest_qp_num;
    note.from_qp = qp->number;
    note.to_generation = note.to_generation ? note.to_generation : qp->partner.generation;
    note.from_generation = qp->generation;
    send_to(qp->channel->peer, note);
}

/* Opens the gate, or gives it the present rights, and tells of both. */
static void greet(tbr_qp *qp, uint8_t flags, uint32_t generation)
{
    struct peer *peer = qp->channel->peer;
    unsigned access = qp->attr.qp_access_flags;
    if (tbr_gate_open(peer->incoming, qp->generation, qp->pd->number, rights_of(access)))
        peer_abort(peer, TBR_NO_MEMORY);
    note_send(qp, (struct note){NOTE_HELLO, flags, .access = (uint8_t)access,
                                .to_generation = generation, .number = qp->channel->number});
}

void note_greet(tbr_qp *qp, uint8_t flags)
{
    greet(qp, flags, qp->partner.generation);
}

static void take_hello(tbr_qp *qp, const struct note *note)
{
    /* Only one that names this generation is known to be recent. */
    if (note->to_generation != qp->generation) {
        if (note->flags & WANTS_HELLO)
            greet(qp, WANTS_HELLO, note->from_generation);
        return;
    }
    /* What was meant for an earlier generation of the partner's must fail first. */
    if (qp->partner.generation && qp->partner.generation != note->from_generation) {
        requester_lose_partner(qp);
        responder_stop(qp);
        qp->responder.served = qp->responder.acknowledged = 0;
        qp->responder.is_deaf = qp->responder.is_vouched_for = false;
        qp->requester.announced = qp->requester.acknowledged = 0;
        qp->requester.credit = qp->requester.in_doubt = 0;
    }
    qp->partner =
        (struct partner){note->from_generation, (uint16_t)note->number, note->access, false};
    if (note->flags & WANTS_HELLO)
        note_greet(qp, 0);
}

static void take_goodbye(tbr_qp *qp, uint8_t status)
{
    /* What the partner sent before it left is still delivered, if that is possible now. */
    qp_channel_advance(qp->channel);
    if (!qp->channel)
        return;
    requester_lose_partner(qp);
    responder_stop(qp);
    qp->responder.is_deaf = true;
    /* Our engine has refused a request of the partner's, which is fatal at both ends. */
    if (status == TBR_WC_REM_ACCESS_ERR || status == TBR_WC_REM_INV_REQ_ERR) {
        qp_alarm_for(qp, status);
        qp_fail(qp, TBR_WC_SUCCESS);
    }
}

/* Returns false if the peer broke the protocol. Notes of a later version are ignored. */
bool note_take(struct peer *peer, const struct note *note)
{
    tbr_qp *qp = table_find(&peer->device->numbers, note->to_qp);
    if (note->type == NOTE_HELLO &&
        (!note->number || note->number >= QP_CHANNELS || note->from_generation < FIRST_GENERATION))
        return false;
    if (!qp || !qp->channel || qp->channel->peer != peer || qp->attr.dest_qp_num != note->from_qp) {
        if (note->type == NOTE_HELLO && (note->flags & WANTS_ABSENT))
            send_to(peer, (struct note){NOTE_ABSENT, .to_qp = note->from_qp, .from_qp = note->to_qp,
                                        .to_generation = note->from_generation});
        return true;
    }
    qp_schedule(qp);
    bool is_partners = note->from_generation == qp->partner.generation && !qp->partner.is_gone;
    if (note->type == NOTE_HELLO)
        take_hello(qp, note);
    else if (note->type == NOTE_GONE && is_partners)
        take_goodbye(qp, note->status);
    else if (note->type == NOTE_ABSENT && note->to_generation == qp->generation)
        requester_time_out(qp);
    else if (note->type == NOTE_ACK && note->to_generation == qp->generation && is_partners)
        return requester_take_ack(qp, note);
    else if (note->type == NOTE_WRITTEN && note->to_generation == qp->generation && is_partners)
        qp->responder.is_vouched_for |= note->number == qp->responder.served;
    return true;
}
