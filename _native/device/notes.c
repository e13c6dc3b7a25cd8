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
    note.to_life = note.to_life ? note.to_life : qp->partner.life;
    note.from_life = qp->life;
    send_to(qp->line->peer, note);
}

/* Opens the gate, or gives it the present rights, and tells of both. */
static void greet(tbr_qp *qp, uint8_t flags, uint32_t life)
{
    struct peer *peer = qp->line->peer;
    unsigned access = qp->attr.qp_access_flags;
    if (tbr_gate_open(peer->incoming, qp->life, qp->pd->number, rights_of(access)))
        peer_abort(peer, TBR_NO_MEMORY);
    note_send(qp, (struct note){NOTE_HELLO, flags, .access = (uint8_t)access, .to_life = life,
                                .number = qp->line->number});
}

void note_greet(tbr_qp *qp, uint8_t flags)
{
    greet(qp, flags, qp->partner.life);
}

static void take_hello(tbr_qp *qp, const struct note *note)
{
    /* Only one that names this life is known to be recent. */
    if (note->to_life != qp->life) {
        if (note->flags & WANTS_HELLO)
            greet(qp, WANTS_HELLO, note->from_life);
        return;
    }
    /* What was meant for an earlier life of the partner's must fail first. */
    if (qp->partner.life && qp->partner.life != note->from_life) {
        requester_lose_partner(qp);
        responder_stop(qp);
        qp->responder.served = qp->responder.acknowledged = 0;
        qp->responder.is_deaf = false;
        qp->requester.announced = qp->requester.acknowledged = 0;
    }
    qp->partner = (struct partner){note->from_life, (uint16_t)note->number, note->access, false};
    if (note->flags & WANTS_HELLO)
        note_greet(qp, 0);
}

static void take_goodbye(tbr_qp *qp, uint8_t status)
{
    /* What the partner sent before it left is still delivered, if that is possible now. */
    line_advance(qp->line);
    if (!qp->line)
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
        (!note->number || note->number >= LINES || note->from_life < FIRST_LIFE))
        return false;
    if (!qp || !qp->line || qp->line->peer != peer || qp->attr.dest_qp_num != note->from_qp) {
        if (note->type == NOTE_HELLO && (note->flags & WANTS_ABSENT))
            send_to(peer, (struct note){NOTE_ABSENT, .to_qp = note->from_qp, .from_qp = note->to_qp,
                                        .to_life = note->from_life});
        return true;
    }
    qp_stir(qp);
    bool is_partners = note->from_life == qp->partner.life && !qp->partner.is_gone;
    if (note->type == NOTE_HELLO)
        take_hello(qp, note);
    else if (note->type == NOTE_GONE && is_partners)
        take_goodbye(qp, note->status);
    else if (note->type == NOTE_ABSENT && note->to_life == qp->life)
        requester_time_out(qp);
    else if (note->type == NOTE_ACK && note->to_life == qp->life && is_partners)
        return requester_take_ack(qp, note->number, note->status);
    return true;
}
