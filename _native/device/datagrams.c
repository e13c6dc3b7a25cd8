/* UD queue pairs and their address handles. A datagram is a message on the peer's connection.
 *
 * Programs expect a fabric that pauses rather than drops. So a datagram waits for room at the
 * sender, and for a receive at the receiver, for as long as the other end seems merely slow. */
#include <arpa/inet.h>

#include "device.h"

#define PATIENCE (500 * MILLISECOND)
/* For each peer, whether it has a connection yet or not. */
#define MOST_DATAGRAMS_PENDING 1024
#define MOST_OUTBOXES 1024
#define USES_OWN_QKEY UINT32_C(0x80000000)

/* What was sent to a GID before it had a connection. */
struct outbox {
    struct list node, messages;
    uint8_t gid[TBR_GID_BYTES];
    unsigned count;
    bool is_announced;
    uint64_t crowded_since;
};

/* The global route header, which has the layout of IPv6's. */
struct grh {
    uint32_t version_class_flow;
    uint16_t payload_bytes;
    uint8_t next_header, hop_limit;
    uint8_t sgid[TBR_GID_BYTES], dgid[TBR_GID_BYTES];
};
_Static_assert(sizeof(struct grh) == TBR_GRH_BYTES, "no padding");

/* ---- Address handles ---- */

tbr_ah *tbr_ah_new(tbr_pd *pd, const struct tbr_ah_attr *attr)
{
    if (!attr->is_global)
        return refuse_new(EINVAL, "a peer is named by its GID; set is_global and dgid");
    if (attr->port_num != 1 || attr->sgid_index >= TBR_GIDS)
        return refuse_new(EINVAL, "port_num must be 1, and sgid_index 0 or 1");
    tbr_ah *ah = malloc(sizeof *ah);
    if (!ah)
        return refuse_new(ENOMEM, "out of memory");
    *ah = (tbr_ah){pd, .attr = *attr};
    device_lock(pd->device);
    list_append(&pd->device->ahs, &ah->node);
    pd->users++;
    device_unlock(pd->device);
    return ah;
}

void tbr_ah_free(tbr_ah *ah)
{
    device_lock(ah->pd->device);
    list_remove(&ah->node);
    ah->pd->users--;
    device_unlock(ah->pd->device);
    free(ah);
}

/* ---- GIDs that have no connection ---- */

static struct outbox *find_outbox(tbr_device *device, const uint8_t *gid)
{
    FOR_EACH (struct outbox, outbox, &device->outboxes, node)
        if (!memcmp(outbox->gid, gid, TBR_GID_BYTES))
            return outbox;
    return NULL;
}

static void want(tbr_device *device, const uint8_t *gid)
{
    if (peer_find(device, gid) || find_outbox(device, gid) || device->is_stopping ||
        device->outbox_count == MOST_OUTBOXES)
        return;
    struct outbox *outbox = calloc(1, sizeof *outbox);
    if (!outbox)
        return;
    memcpy(outbox->gid, gid, TBR_GID_BYTES);
    list_init(&outbox->messages);
    list_append(&device->outboxes, &outbox->node);
    device->outbox_count++;
    device->unannounced++;
}

bool tbr_device_next_wanted(tbr_device *device, uint8_t *gid)
{
    if (!device->unannounced)
        return false;
    bool is_found = false;
    device_lock(device);
    FOR_EACH (struct outbox, outbox, &device->outboxes, node) {
        if (!outbox->is_announced && !is_found) {
            outbox->is_announced = is_found = true;
            device->unannounced--;
            memcpy(gid, outbox->gid, TBR_GID_BYTES);
        }
    }
    device_unlock(device);
    return is_found;
}

static void wake_senders(tbr_device *device)
{
    FOR_EACH (tbr_qp, qp, &device->crowded, crowded_node) {
        list_remove(&qp->crowded_node);
        qp_schedule(qp);
    }
}

void datagrams_release(tbr_device *device, const uint8_t *gid, struct peer *peer)
{
    struct outbox *outbox = find_outbox(device, gid);
    if (!outbox)
        return;
    FOR_EACH (struct device_message, message, &outbox->messages, node) {
        list_remove(&message->node);
        if (peer)
            peer_post(peer, message, 0, false);
        else
            free(message);
    }
    list_remove(&outbox->node);
    device->outbox_count--;
    device->unannounced -= !outbox->is_announced;
    free(outbox);
    wake_senders(device);
}

void datagrams_drop_all(tbr_device *device)
{
    FOR_EACH (struct outbox, outbox, &device->outboxes, node)
        datagrams_release(device, outbox->gid, NULL);
}

/* ---- Sending ---- */

/* Waits for room. Returns false after too long, since other peers' datagrams wait behind it. */
static bool await_room(tbr_qp *qp, uint64_t *crowded_since)
{
    uint64_t now = os_now();
    *crowded_since = *crowded_since ? *crowded_since : now;
    if (now >= *crowded_since + PATIENCE)
        return false;
    list_append_once(&qp->device->crowded, &qp->crowded_node);
    qp_set_deadline(qp, &qp->requester.deadline, *crowded_since + PATIENCE - now);
    return true;
}

bool datagram_send(tbr_qp *qp, struct send *send)
{
    struct device_message *message = send->copy;
    struct peer *peer = peer_find(qp->device, message->dgid);
    struct outbox *outbox = peer ? NULL : find_outbox(qp->device, message->dgid);
    qp->requester.deadline = 0;
    if (peer ? peer->is_lost : !outbox)
        return true;
    if ((peer ? peer->datagrams_pending : outbox->count) >= MOST_DATAGRAMS_PENDING)
        return !await_room(qp, peer ? &peer->crowded_since : &outbox->crowded_since);
    send->copy = NULL;
    if (peer) {
        peer_post(peer, message, 0, false);
    } else {
        list_append(&outbox->messages, &message->node);
        outbox->count++;
    }
    return true;
}

void datagram_sent(struct peer *peer)
{
    peer->datagrams_pending--;
    peer->crowded_since = 0;
    wake_senders(peer->device);
}

/* Copies the data into a message now. Returns the status, which is reported in its turn. */
static uint8_t prepare(tbr_qp *qp, struct send *send, const struct tbr_datagram_wr *request)
{
    const struct tbr_ah_attr *path = &request->ah->attr;
    if (send->nbytes > TBR_MAX_DATAGRAM)
        return TBR_WC_LOC_LEN_ERR;
    if (!send_is_usable(qp, send))
        return TBR_WC_LOC_PROT_ERR;
    struct device_message *message = send->copy =
        message_new(DATAGRAM_CHANNEL, sizeof(struct datagram) + send->nbytes);
    if (!message)
        return TBR_WC_GENERAL_ERR;
    struct datagram header = {
        .to_qp = request->remote_qpn,
        .from_qp = qp->number,
        .qkey = request->remote_qkey & USES_OWN_QKEY ? qp->attr.qkey : request->remote_qkey,
        .imm_data = send->wr.imm_data,
        .flow_label = path->flow_label,
        .hop_limit = path->hop_limit,
        .traffic_class = path->traffic_class,
        .has_imm = send->wr.opcode == TBR_WR_SEND_WITH_IMM,
        .is_solicited = (send->wr.send_flags & TBR_SEND_SOLICITED) != 0,
    };
    memcpy(message->dgid, path->dgid, TBR_GID_BYTES);
    bool is_whole = send_gather(qp, send, message->bytes + sizeof header, send->nbytes);
    /* After a fault the copy is blanked, and addressed to no queue pair. */
    if (!is_whole) {
        header.to_qp = 0;
        memset(message->bytes + sizeof header, 0, send->nbytes);
    }
    memcpy(message->bytes, &header, sizeof header);
    want(qp->device, path->dgid);
    return is_whole ? TBR_WC_SUCCESS : TBR_WC_LOC_PROT_ERR;
}

static int post(tbr_qp *qp, const struct tbr_datagram_wr *request)
{
    if (qp->type != TBR_QPT_UD)
        return refuse(EINVAL, "only a UD queue pair takes an address handle");
    if (!is_send(request->wr.opcode))
        return refuse(EINVAL, "a UD queue pair can only send, with or without an immediate");
    if (!request->ah || request->ah->pd != qp->pd)
        return refuse(EINVAL, "a datagram needs an address handle of the queue pair's domain");
    int error = requester_append(qp, &request->wr);
    if (!error && qp->attr.qp_state == TBR_QPS_RTS) {
        struct send *send = send_at(qp, qp->requester.tail - 1);
        send->status = prepare(qp, send, request);
    }
    return error;
}

int tbr_qp_post_datagrams(tbr_qp *qp, const struct tbr_datagram_wr *requests, unsigned count,
                          unsigned *posted)
{
    int error = 0;
    device_lock(qp->device);
    for (*posted = 0; *posted < count && !(error = post(qp, &requests[*posted]));)
        ++*posted;
    device_unlock(qp->device);
    return error;
}

/* ---- Receiving ---- */

/* Keeps a datagram if receives have only just run out, since more are likely. Else drops it. */
static enum reception await_receive(tbr_qp *qp)
{
    uint64_t now = os_now(), end = qp->receives->emptied_at + PATIENCE;
    if (!qp->receives->emptied_at || now >= end)
        return TAKEN;
    qp->device->holds_datagrams = true;
    qp_set_deadline(qp, &qp->responder.deadline, end - now);
    return NOT_YET;
}

static struct grh grh_of(const struct peer *peer, const struct datagram *header, size_t nbytes)
{
    enum { VERSION = 6, INFINIBAND_TRANSPORT = 0x1b, FLOW_MASK = 0xfffff };
    struct grh grh = {htonl((uint32_t)VERSION << 28 | (uint32_t)header->traffic_class << 20 |
                            (header->flow_label & FLOW_MASK)),
                      htons((uint16_t)nbytes), INFINIBAND_TRANSPORT,
                      .hop_limit = header->hop_limit};
    memcpy(grh.sgid, peer->gid, TBR_GID_BYTES);
    memcpy(grh.dgid, peer->device->gid, TBR_GID_BYTES);
    return grh;
}

static uint8_t land(tbr_qp *qp, struct grh grh, const uint8_t *payload, size_t nbytes)
{
    const struct receive *receive = qp->responder.claimed;
    const tbr_pd *pd = qp->receives->pd;
    struct tbr_sge sges[TBR_MAX_SGE];
    if (sizeof grh + nbytes > length_of(receive->sges, receive->num_sge))
        return TBR_WC_LOC_LEN_ERR;
    if (!list_is_usable(pd, sges, list_cut(receive->sges, sizeof grh + nbytes, sges), true) ||
        !list_store(pd, sges, 0, (const uint8_t *)&grh, sizeof grh) ||
        !list_store(pd, sges, sizeof grh, payload, nbytes))
        return TBR_WC_LOC_PROT_ERR;
    return TBR_WC_SUCCESS;
}

enum reception datagram_take(struct peer *peer, const uint8_t *bytes, size_t nbytes)
{
    const struct datagram *header = (const void *)bytes;
    if (nbytes < sizeof *header || (nbytes -= sizeof *header) > TBR_MAX_DATAGRAM)
        return MALFORMED;
    tbr_qp *qp = table_find(&peer->device->numbers, header->to_qp);
    if (!qp || qp->type != TBR_QPT_UD || !is_active(qp) || qp->attr.qkey != header->qkey)
        return TAKEN;
    qp->responder.deadline = 0;
    if (!receives_claim(qp))
        return await_receive(qp);
    struct tbr_wc completion = {
        .status = land(qp, grh_of(peer, header, nbytes), bytes + sizeof *header, nbytes),
        .opcode = TBR_WC_RECV,
        .byte_len = (uint32_t)(TBR_GRH_BYTES + nbytes),
        .imm_data = header->has_imm ? header->imm_data : 0,
        .src_qp = header->from_qp & 0xffffff,
        .wc_flags = header->has_imm ? TBR_WC_GRH | TBR_WC_WITH_IMM : TBR_WC_GRH,
    };
    receives_complete(qp, completion, header->is_solicited);
    if (completion.status)
        qp_fail(qp, TBR_WC_SUCCESS);
    return TAKEN;
}
