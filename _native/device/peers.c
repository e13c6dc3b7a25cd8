/* Other devices: the connection to each, and the messages that go and come on it. */
#include "device.h"

/* A peer that makes us answer, and takes no answers, is dropped. */
#define MOST_NOTES_PENDING 131072

static struct peer *find_peer(tbr_device *device, const uint8_t *gid)
{
    FOR_EACH (struct peer, peer, &device->peers, node)
        if (!memcmp(peer->gid, gid, TBR_GID_BYTES))
            return peer;
    return NULL;
}

static bool waits_for(const tbr_qp *qp, const uint8_t *gid)
{
    return qp->life && !qp->line && !qp->is_unreachable &&
           !memcmp(qp->attr.dgid, gid, TBR_GID_BYTES);
}

/* The failure of its receives then tells the queue pairs. */
void peer_abort(struct peer *peer, int status)
{
    tbr_connection_abort(peer->outgoing, status);
    tbr_connection_abort(peer->incoming, status);
}

/* One whose partner has said goodbye stays as it is, as on a card. */
static void lose(struct peer *peer)
{
    peer->is_lost = true;
    for (unsigned at = 0; at < peer->line_count; at++) {
        tbr_qp *qp = peer->lines[at]->qp;
        if (!qp)
            continue;
        bool was_connected = qp->partner.life && !qp->partner.is_gone;
        qp->is_unreachable = true;
        requester_lose_partner(qp);
        requester_advance(qp);
        if (was_connected) {
            qp_alarm_for(qp, TBR_WC_GENERAL_ERR);
            qp_fail(qp, TBR_WC_SUCCESS);
        }
    }
}

/* ---- Sending ---- */

void *peer_send(struct peer *peer, uint16_t line, uint32_t life, size_t nbytes, bool may_wait)
{
    if (peer->is_lost)
        return NULL;
    struct parcel *parcel = malloc(sizeof *parcel + nbytes);
    if (!parcel || (!line && peer->notes_pending == MOST_NOTES_PENDING)) {
        peer_abort(peer, parcel ? TBR_PEER_FAULTY : TBR_NO_MEMORY);
        free(parcel);
        return NULL;
    }
    parcel->peer = peer;
    parcel->is_note = !line;
    peer->notes_pending += !line;
    list_append(&peer->parcels, &parcel->node);
    struct tbr_request *request = device_request(peer->device, peer->outgoing, TBR_SEND,
                                                 CHANNEL_OF(line), (uintptr_t)parcel | PARCEL);
    request->flags = may_wait ? 0 : TBR_PROMPT | TBR_PATIENT;
    request->group = life;
    request->local = parcel->bytes;
    request->nbytes = nbytes;
    return parcel->bytes;
}

void peer_take_parcel_back(struct parcel *parcel)
{
    parcel->peer->notes_pending -= parcel->is_note;
    list_remove(&parcel->node);
    free(parcel);
}

/* ---- Receiving ---- */

static void post_receive(struct line *line, uint32_t index)
{
    struct tbr_request *request =
        device_request(line->peer->device, line->peer->incoming, TBR_RECEIVE,
                       CHANNEL_OF(line->number), (uintptr_t)line | LINE);
    request->local = line->buffers[index % STANDING_RECEIVES];
    request->nbytes = PARCEL_BYTES;
    line->peer->receives_pending++;
}

static struct line *add_line(struct peer *peer)
{
    struct line *line = malloc(sizeof *line);
    if (!line)
        return NULL;
    memset(line, 0, offsetof(struct line, buffers));
    line->peer = peer;
    line->number = (uint16_t)peer->line_count;
    for (uint32_t index = 0; index < STANDING_RECEIVES; index++)
        post_receive(line, index);
    return peer->lines[peer->line_count++] = line;
}

static enum reception take(struct line *line, const uint8_t *bytes, size_t nbytes)
{
    if (line->number)
        return line->qp ? responder_take(line->qp, bytes, nbytes) : TAKEN;
    bool is_note = nbytes >= sizeof(struct note) && note_take(line->peer, (const void *)bytes);
    return is_note ? TAKEN : MALFORMED;
}

void line_advance(struct line *line)
{
    while (line->taken != line->arrived) {
        uint32_t index = line->taken % STANDING_RECEIVES;
        tbr_qp *qp = line->qp;
        enum reception reception = take(line, line->buffers[index], line->sizes[index]);
        /* A queue pair that has failed on this message has emptied the line. */
        if (reception == NOT_YET || line->qp != qp)
            return;
        if (reception == MALFORMED)
            peer_abort(line->peer, TBR_PEER_FAULTY);
        if (!line->peer->is_lost)
            post_receive(line, index);
        line->taken++;
    }
}

void peer_take_arrival(struct line *line, uint64_t status, uint64_t nbytes)
{
    line->peer->receives_pending--;
    if (status == TBR_TOO_BIG) {
        peer_abort(line->peer, TBR_PEER_FAULTY);
    } else if (!status) {
        line->sizes[line->arrived++ % STANDING_RECEIVES] = (uint32_t)nbytes;
        if (line->qp)
            qp_stir(line->qp);
        else
            line_advance(line);
    }
    /* Only after the last note, which may be a goodbye. */
    if (status && !line->number && !line->peer->is_lost)
        lose(line->peer);
}

/* ---- Attaching and detaching ---- */

void peers_lend_line(tbr_qp *qp)
{
    struct peer *peer = find_peer(qp->device, qp->attr.dgid);
    if (!peer || peer->is_lost)
        return;
    unsigned at = 1;
    while (at < peer->line_count && peer->lines[at]->qp)
        at++;
    qp->line = at < peer->line_count ? peer->lines[at] : add_line(peer);
    qp->is_unreachable = !qp->line;
    if (qp->line) {
        qp->line->qp = qp;
        note_greet(qp, WANTS_HELLO);
    }
    qp_stir(qp);
}

static int attach(tbr_device *device, struct peer *peer)
{
    if (device->is_stopping || find_peer(device, peer->gid))
        return refuse(EEXIST, "the device is closed, or has a connection to that GID");
    if (!add_line(peer))
        return refuse(ENOMEM, "out of memory");
    list_append(&device->peers, &peer->node);
    FOR_EACH (tbr_qp, qp, &device->qps, node)
        if (waits_for(qp, peer->gid))
            peers_lend_line(qp);
    return 0;
}

int tbr_device_attach(tbr_device *device, const uint8_t *gid, tbr_connection *outgoing,
                      tbr_connection *incoming)
{
    struct peer *peer = calloc(1, sizeof *peer);
    if (!peer)
        return refuse(ENOMEM, "out of memory");
    peer->device = device;
    peer->outgoing = outgoing;
    peer->incoming = incoming;
    memcpy(peer->gid, gid, TBR_GID_BYTES);
    list_init(&peer->parcels);
    device_lock(device);
    int error = attach(device, peer);
    device_unlock(device);
    if (error)
        free(peer);
    return error;
}

/* The connection has ended, so all that points to the peer has completed, or does so at once. */
static void drain(struct peer *peer)
{
    while ((peer->receives_pending || !list_empty(&peer->parcels)) &&
           device_reap(peer->device, NULL, TBR_POLL_LAST)) {
    }
}

void peer_free(struct peer *peer)
{
    tbr_device *device = peer->device;
    device_submit(device);
    peer_abort(peer, TBR_ABORTED);
    drain(peer);
    lose(peer);
    for (unsigned at = 0; at < peer->line_count; at++) {
        tbr_qp *qp = peer->lines[at]->qp;
        if (qp) {
            requester_stop(qp);
            qp->line = NULL;
        }
    }
    drain(peer);
    while (peer->line_count)
        free(peer->lines[--peer->line_count]);
    FOR_EACH (struct parcel, parcel, &peer->parcels, node)
        free(parcel);
    list_remove(&peer->node);
    free(peer);
}

void tbr_device_detach(tbr_device *device, const uint8_t *gid)
{
    device_lock(device);
    struct peer *peer = find_peer(device, gid);
    FOR_EACH (tbr_qp, qp, &device->qps, node) {
        if (!peer && waits_for(qp, gid)) {
            qp->is_unreachable = true;
            qp_stir(qp);
        }
    }
    if (peer)
        peer_free(peer);
    device_unlock(device);
}
