/* Control messages, by which two queue pairs find each other, acknowledge sends, and part. */
#include "device.h"

static void send_to(struct peer *peer, struct control control)
{
    void *bytes = peer_send(peer, 0, 0, sizeof control, false);
    if (bytes)
        memcpy(bytes, &control, sizeof control);
}

void control_send(tbr_qp *qp, struct control control)
{
    control.to_qp = qp->attr.dest_qp_num;
    control.from_qp = qp->number;
    control.to_generation = control.to_generation ? control.to_generation : qp->partner.generation;
    control.from_generation = qp->generation;
    send_to(qp->channel->peer, control);
}

/* Opens the gate or updates its rights, and sends a hello with those rights and our channel. */
static void greet(tbr_qp *qp, uint8_t flags, uint32_t generation)
{
    struct peer *peer = qp->channel->peer;
    unsigned access = qp->attr.qp_access_flags;
    if (tbr_gate_open(peer->incoming, qp->generation, qp->pd->number, rights_of(access)))
        peer_abort(peer, TBR_NO_MEMORY);
    control_send(qp, (struct control){CONTROL_HELLO, flags, .access = (uint8_t)access,
                                      .to_generation = generation, .number = qp->channel->number});
}

void control_greet(tbr_qp *qp, uint8_t flags)
{
    greet(qp, flags, qp->partner.generation);
}

static void take_hello(tbr_qp *qp, const struct control *control)
{
    /* Only a hello that names this generation is known to be recent. */
    if (control->to_generation != qp->generation) {
        if (control->flags & WANTS_HELLO)
            greet(qp, WANTS_HELLO, control->from_generation);
        return;
    }
    /* What was meant for an earlier generation of the partner's must fail first. */
    if (qp->partner.generation && qp->partner.generation != control->from_generation) {
        requester_lose_partner(qp);
        responder_stop(qp);
        qp->responder.served = qp->responder.acknowledged = 0;
        qp->responder.is_deaf = qp->responder.is_vouched_for = false;
        qp->requester.announced = qp->requester.acknowledged = 0;
        qp->requester.credit = qp->requester.in_doubt = 0;
    }
    qp->partner = (struct partner){control->from_generation, (uint16_t)control->number,
                                   control->access, false};
    if (control->flags & WANTS_HELLO)
        control_greet(qp, 0);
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

/* Returns false if the peer broke the protocol. Control messages of a later version are ignored. */
bool control_take(struct peer *peer, const struct control *control)
{
    tbr_qp *qp = table_find(&peer->device->numbers, control->to_qp);
    if (control->type == CONTROL_HELLO && (!control->number || control->number >= QP_CHANNELS ||
                                           control->from_generation < FIRST_GENERATION))
        return false;
    if (!qp || !qp->channel || qp->channel->peer != peer ||
        qp->attr.dest_qp_num != control->from_qp) {
        if (control->type == CONTROL_HELLO && (control->flags & WANTS_ABSENT))
            send_to(peer, (struct control){CONTROL_ABSENT, .to_qp = control->from_qp,
                                           .from_qp = control->to_qp,
                                           .to_generation = control->from_generation});
        return true;
    }
    qp_schedule(qp);
    bool is_partners = control->from_generation == qp->partner.generation && !qp->partner.is_gone;
    if (control->type == CONTROL_HELLO)
        take_hello(qp, control);
    else if (control->type == CONTROL_GONE && is_partners)
        take_goodbye(qp, control->status);
    else if (control->type == CONTROL_ABSENT && control->to_generation == qp->generation)
        requester_time_out(qp);
    else if (control->type == CONTROL_ACK && control->to_generation == qp->generation &&
             is_partners)
        return requester_take_ack(qp, control->number, control->receives, control->status);
    else if (control->type == CONTROL_WRITTEN && control->to_generation == qp->generation &&
             is_partners)
        qp->responder.is_vouched_for |= control->number == qp->responder.served;
    return true;
}
