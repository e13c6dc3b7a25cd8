/* Other devices: the connection to each, and the messages that go and come on it. */
#include "device.h"

/* A peer that makes us answer, and takes no answers, is dropped. */
#define MOST_CONTROLS_PENDING 131072

struct peer *peer_find(tbr_device *device, const uint8_t *gid)
{
    FOR_EACH (struct peer, peer, &device->peers, node)
        if (!memcmp(peer->gid, gid, TBR_GID_BYTES))
            return peer;
    return NULL;
}

static bool waits_for(const tbr_qp *qp, const uint8_t *gid)
{
    return qp->generation && !qp->channel && !qp->is_unreachable &&
           !memcmp(qp->attr.dgid, gid, TBR_GID_BYTES);
}

/* Aborts its connections. The queue pairs learn of it when the standing receives fail. */
void peer_abort(struct peer *peer, int status)
{
    tbr_connection_abort(peer->outgoing, status);
    tbr_connection_abort(peer->incoming, status);
}

/* Fails a lost peer's queue pairs. One whose partner has said goodbye stays, as on a card. */
static void lose(struct peer *peer)
{
    peer->is_lost = true;
    for (unsigned at = 0; at < peer->channel_count; at++) {
        tbr_qp *qp = peer->channels[at]->qp;
        if (!qp)
            continue;
        bool was_connected = qp->partner.generation && !qp->partner.is_gone;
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

struct device_message *message_new(uint16_t carrier, size_t nbytes)
{
    struct device_message *message = malloc(sizeof *message + nbytes);
    if (message)
        *message = (struct device_message){.nbytes = (uint32_t)nbytes, .carrier = carrier};
    return message;
}

void peer_post(struct peer *peer, struct device_message *message, uint32_t generation,
               bool may_wait)
{
    message->peer = peer;
    peer->controls_pending += message->carrier == CONTROL_CHANNEL;
    peer->datagrams_pending += message->carrier == DATAGRAM_CHANNEL;
    list_append(&peer->messages, &message->node);
    struct tbr_request *request = device_request(
        peer->device, peer->outgoing, TBR_SEND, message->carrier, (uintptr_t)message | TAG_MESSAGE);
    request->flags = may_wait ? 0 : TBR_PROMPT | TBR_DELAYED_ACK;
    request->group = generation;
    request->local = message->bytes;
    request->nbytes = message->nbytes;
}

void *peer_send(struct peer *peer, uint16_t channel, uint32_t generation, size_t nbytes,
                bool may_wait)
{
    if (peer->is_lost)
        return NULL;
    struct device_message *message = message_new(CHANNEL_OF(channel), nbytes);
    if (!message || (!channel && peer->controls_pending == MOST_CONTROLS_PENDING)) {
        peer_abort(peer, message ? TBR_PEER_FAULTY : TBR_NO_MEMORY);
        free(message);
        return NULL;
    }
    peer_post(peer, message, generation, may_wait);
    return message->bytes;
}

void peer_take_message_back(struct device_message *message)
{
    message->peer->controls_pending -= message->carrier == CONTROL_CHANNEL;
    if (message->carrier == DATAGRAM_CHANNEL)
        datagram_sent(message->peer);
    list_remove(&message->node);
    free(message);
}

/* ---- Receiving ---- */

static void post_receive(struct qp_channel *channel, uint32_t index)
{
    struct tbr_request *request =
        device_request(channel->peer->device, channel->peer->incoming, TBR_RECEIVE,
                       channel->carrier, (uintptr_t)channel | TAG_CHANNEL);
    request->local = channel->buffers[index % STANDING_RECEIVES];
    request->nbytes = MESSAGE_BYTES;
    channel->peer->receives_pending++;
}

static struct qp_channel *open_channel(struct qp_channel *channel, struct peer *peer,
                                       uint16_t carrier)
{
    memset(channel, 0, offsetof(struct qp_channel, buffers));
    channel->peer = peer;
    channel->number = (uint16_t)((carrier - CONTROL_CHANNEL) / 2);
    channel->carrier = carrier;
    for (uint32_t index = 0; index < STANDING_RECEIVES; index++)
        post_receive(channel, index);
    return channel;
}

static struct qp_channel *add_channel(struct peer *peer)
{
    assert(peer->channel_count < QP_CHANNELS);
    struct qp_channel *channel = malloc(sizeof *channel);
    if (!channel)
        return NULL;
    open_channel(channel, peer, CHANNEL_OF(peer->channel_count));
    return peer->channels[peer->channel_count++] = channel;
}

static enum reception take(struct qp_channel *channel, const uint8_t *bytes, size_t nbytes)
{
    if (channel->carrier == DATAGRAM_CHANNEL)
        return datagram_take(channel->peer, bytes, nbytes);
    if (channel->number)
        return channel->qp ? responder_take(channel->qp, bytes, nbytes) : TAKEN;
    bool is_valid =
        nbytes >= sizeof(struct control) && control_take(channel->peer, (const void *)bytes);
    return is_valid ? TAKEN : MALFORMED;
}

void qp_channel_advance(struct qp_channel *channel)
{
    while (channel->taken != channel->arrived) {
        uint32_t index = channel->taken % STANDING_RECEIVES;
        tbr_qp *qp = channel->qp;
        enum reception reception = take(channel, channel->buffers[index], channel->sizes[index]);
        /* A queue pair that has failed on this message has emptied the channel. */
        if (reception == NOT_YET || channel->qp != qp)
            return;
        if (reception == MALFORMED)
            peer_abort(channel->peer, TBR_PEER_FAULTY);
        if (!channel->peer->is_lost)
            post_receive(channel, index);
        channel->taken++;
    }
}

void peer_take_arrival(struct qp_channel *channel, uint64_t status, uint64_t nbytes)
{
    assert(channel->peer->receives_pending);
    assert(channel->arrived - channel->taken < STANDING_RECEIVES);
    channel->peer->receives_pending--;
    if (status == TBR_TOO_BIG) {
        peer_abort(channel->peer, TBR_PEER_FAULTY);
    } else if (!status) {
        channel->sizes[channel->arrived++ % STANDING_RECEIVES] = (uint32_t)nbytes;
        if (channel->qp)
            qp_schedule(channel->qp);
        else
            qp_channel_advance(channel);
    }
    /* Only after the last control message, which may be a goodbye. */
    if (status && channel->carrier == CONTROL_CHANNEL && !channel->peer->is_lost)
        lose(channel->peer);
}

/* ---- Attaching and detaching ---- */

void peers_lend_channel(tbr_qp *qp)
{
    assert(qp->generation && !qp->channel);
    struct peer *peer = peer_find(qp->device, qp->attr.dgid);
    if (!peer || peer->is_lost)
        return;
    unsigned at = 1;
    while (at < peer->channel_count && peer->channels[at]->qp)
        at++;
    qp->channel = at < peer->channel_count ? peer->channels[at] : add_channel(peer);
    qp->is_unreachable = !qp->channel;
    if (qp->channel) {
        qp->channel->qp = qp;
        control_greet(qp, WANTS_HELLO);
    }
    qp_schedule(qp);
}

static int attach(tbr_device *device, struct peer *peer)
{
    if (device->is_stopping || peer_find(device, peer->gid))
        return refuse(EEXIST, "the device is closed, or has a connection to that GID");
    struct qp_channel *datagrams = malloc(sizeof *datagrams);
    if (!datagrams || !add_channel(peer)) {
        free(datagrams);
        return refuse(ENOMEM, "out of memory");
    }
    peer->datagrams = open_channel(datagrams, peer, DATAGRAM_CHANNEL);
    list_append(&device->peers, &peer->node);
    datagrams_release(device, peer->gid, peer);
    FOR_EACH (tbr_qp, qp, &device->qps, node)
        if (waits_for(qp, peer->gid))
            peers_lend_channel(qp);
    return 0;
}

int tbr_device_attach(tbr_device *device, const uint8_t *own_gid, const uint8_t *gid,
                      tbr_connection *outgoing, tbr_connection *incoming)
{
    struct peer *peer = calloc(1, sizeof *peer);
    if (!peer)
        return refuse(ENOMEM, "out of memory");
    peer->device = device;
    peer->outgoing = outgoing;
    peer->incoming = incoming;
    memcpy(peer->gid, gid, TBR_GID_BYTES);
    list_init(&peer->messages);
    device_lock(device);
    memcpy(device->gid, own_gid, TBR_GID_BYTES);
    int error = attach(device, peer);
    device_unlock(device);
    if (error)
        free(peer);
    return error;
}

/* Reaps all that points to the peer. The connection has ended, so that completes at once. */
static void drain(struct peer *peer)
{
    while ((peer->receives_pending || !list_empty(&peer->messages)) &&
           device_reap(peer->device, TBR_POLL_LAST)) {
    }
}

void peer_free(struct peer *peer)
{
    tbr_device *device = peer->device;
    device_submit(device);
    peer_abort(peer, TBR_ABORTED);
    drain(peer);
    lose(peer);
    for (unsigned at = 0; at < peer->channel_count; at++) {
        tbr_qp *qp = peer->channels[at]->qp;
        if (qp) {
            requester_stop(qp);
            qp->channel = NULL;
        }
    }
    drain(peer);
    free(peer->datagrams);
    while (peer->channel_count)
        free(peer->channels[--peer->channel_count]);
    FOR_EACH (struct device_message, message, &peer->messages, node)
        free(message);
    list_remove(&peer->node);
    free(peer);
}

void tbr_device_detach(tbr_device *device, const uint8_t *gid)
{
    device_lock(device);
    struct peer *peer = peer_find(device, gid);
    FOR_EACH (tbr_qp, qp, &device->qps, node) {
        if (!peer && waits_for(qp, gid)) {
            qp->is_unreachable = true;
            qp_schedule(qp);
        }
    }
    if (peer)
        peer_free(peer);
    else
        datagrams_release(device, gid, NULL);
    device_unlock(device);
}
