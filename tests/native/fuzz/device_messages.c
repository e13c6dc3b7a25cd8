/* A peer that has the secret and says anything to a queue pair, in a datagram too, or scribbles on
 * a mailbox, while this end posts requests of its own. The connection has no rail, so the engine's
 * answers are made up. */
#include "../connect.h"
#include "aiotbrdma_mailbox.h"
#include "device/device.h"
#include "input.h"

enum { MEMORY_BYTES = 20000, DEPTH = 4, SLOTS = 2, SLOT_BYTES = 64 };

struct world {
    tbr_device *device;
    tbr_qp *qps[2]; /* the second is the mailbox's */
    tbr_qp *ud;
    tbr_srq *srq;   /* the UD queue pair's, and for some inputs the first one's too */
    tbr_ah *ahs[2]; /* the second leads to a GID that has no connection */
    tbr_cq *cq;
    uint32_t key;
    uint8_t *mailbox;
};

enum subject { CONTROLS, FIRST_PAIR, MAILBOX, DATAGRAMS };

static const uint8_t gid[TBR_GID_BYTES] = {1}, own_gid[TBR_GID_BYTES] = {2};

static uint32_t some_generation(struct input *input)
{
    return FIRST_GENERATION + (uint32_t)take_number(input);
}

static size_t make_message(const struct world *world, struct input *input, enum subject subject,
                           uint8_t *bytes)
{
    const tbr_qp *all[] = {world->qps[0], world->qps[1], world->ud};
    if (subject == DATAGRAMS) {
        struct datagram header = {.to_qp =
                                      all[take_byte(input) % 3]->number + take_byte(input) / 250};
        header.qkey = take_byte(input) / 250;
        header.from_qp = header.flow_label = (uint32_t)take_number(input);
        take_bytes(input, &header.hop_limit, 4);
        memcpy(bytes, &header, sizeof header);
        return take_number(input) % (2 * TBR_MAX_DATAGRAM);
    }
    if (subject == CONTROLS) {
        struct control control = {.to_qp = all[take_byte(input) % 3]->number};
        take_bytes(input, &control.type, 4);
        control.to_generation = some_generation(input);
        control.from_generation = some_generation(input);
        control.number = (uint32_t)take_number(input);
        control.receives = (uint32_t)take_number(input);
        memcpy(bytes, &control, sizeof control);
        return sizeof control;
    }
    struct envelope envelope = {.to_generation = some_generation(input)};
    envelope.from_generation = some_generation(input);
    envelope.nbytes = (uint32_t)take_number(input);
    envelope.key = world->key + take_number(input);
    envelope.address = take_number(input);
    take_bytes(input, &envelope.opcode, 4);
    envelope.served = (uint32_t)take_number(input);
    memcpy(bytes, &envelope, sizeof envelope);
    return sizeof envelope + take_number(input) % MOST_CARRIED;
}

static void hear(const struct world *world, struct input *input, enum subject subject, bool is_cut)
{
    device_lock(world->device);
    struct peer *peer = LIST_FIRST(&world->device->peers, struct peer, node);
    struct qp_channel *channel = subject == DATAGRAMS ? peer->datagrams : peer->channels[subject];
    if (channel->arrived - channel->taken < STANDING_RECEIVES) {
        size_t nbytes = make_message(world, input, subject,
                                     channel->buffers[channel->arrived % STANDING_RECEIVES]);
        peer->receives_pending++;
        peer_take_arrival(channel, TBR_OK, is_cut ? nbytes / 2 : nbytes);
    }
    device_unlock(world->device);
}

static void post(const struct world *world, struct input *input, bool receives, bool is_datagram)
{
    struct tbr_sge list[2];
    for (int at = 0; at < 2; at++) {
        list[at] = (struct tbr_sge){take_number(input), .lkey = world->key};
        list[at].length = (uint32_t)take_number(input);
    }
    uint8_t choice = take_byte(input);
    struct tbr_wr wr = {0, list, choice % 3, choice / 4 % 8, .send_flags = choice / 32};
    struct tbr_datagram_wr datagram = {wr, .ah = world->ahs[choice % 2]};
    if (is_datagram && receives)
        tbr_srq_post_recv(world->srq, &wr, 1, &(unsigned){0});
    else if (is_datagram)
        tbr_qp_post_datagrams(world->ud, &datagram, 1, &(unsigned){0});
    else
        (receives ? tbr_qp_post_recv : tbr_qp_post_send)(world->qps[0], &wr, 1, &(unsigned){0});
}

/* Everything that the queue pair has given the engine fails. */
static void fail_operations(const struct world *world)
{
    tbr_qp *qp = world->qps[0];
    device_lock(world->device);
    if (qp->channel) {
        tbr_cancel_group(qp->channel->peer->outgoing, qp->generation);
        tbr_cancel_group(qp->channel->peer->outgoing, fetch_group(qp));
    }
    device_hand_back(world->device, false);
    device_unlock(world->device);
}

static void step(const struct world *world, struct input *input)
{
    uint8_t choice = take_byte(input), action = choice % 24;
    if (action < 8) {
        hear(world, input, action / 3, choice >= 240);
    } else if (action < 12) {
        post(world, input, action % 2, false);
    } else if (action == 12) {
        tbr_cq_poll(world->cq, 1, &(struct tbr_wc){0});
    } else if (action == 13) {
        fail_operations(world);
    } else if (action == 14) {
        uint64_t word = take_byte(input) % (tbr_mailbox_size(SLOTS, SLOT_BYTES) / 8);
        device_lock(world->device);
        ((uint64_t *)(void *)world->mailbox)[word] = take_number(input);
        mailboxes_advance(world->device);
        device_unlock(world->device);
    } else if (action < 18) {
        hear(world, input, DATAGRAMS, false);
    } else if (action < 21) {
        post(world, input, action != 18, true);
    } else if (action == 21) {
        struct tbr_srq_attr attr = {take_byte(input) % 8, .srq_limit = choice / 24};
        tbr_srq_modify(world->srq, &attr, take_byte(input) % 4);
    } else if (action == 22) {
        CHECK(!tbr_qp_modify(world->ud, &(struct tbr_qp_attr){0}, TBR_QP_STATE));
        open_for_datagrams(world->ud, 0);
    } else {
        CHECK(!tbr_qp_modify(world->qps[0], &(struct tbr_qp_attr){0}, TBR_QP_STATE));
        connect_queue_pair(world->qps[0], gid, 0);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t nbytes)
{
    struct input input = {data, nbytes};
    tbr_engine *engine = tbr_engine_new(1);
    tbr_connection *connection = tbr_connection_new(tbr_queue_new(engine), 0, 1000 * SECOND);
    struct world world = {tbr_device_new(engine),
                          .mailbox = malloc(tbr_mailbox_size(SLOTS, SLOT_BYTES))};
    tbr_pd *pd = tbr_pd_new(world.device);
    uint8_t *memory = calloc(1, MEMORY_BYTES);
    CHECK(!tbr_mr_new(pd, memory, MEMORY_BYTES, 0, 15, false, &world.key));
    CHECK(!tbr_device_attach(world.device, own_gid, gid, connection, connection));
    CHECK((world.srq = tbr_srq_new(pd, DEPTH, 2, NULL, 0)));
    struct tbr_qp_init init;
    for (int at = 2; at--;) {
        world.cq = tbr_cq_new(world.device, 2 * SLOTS + 1, NULL, 0);
        init = (struct tbr_qp_init){world.cq,
                                    world.cq,
                                    !at && take_byte(&input) % 2 ? world.srq : NULL,
                                    {2 * SLOTS + 1, DEPTH, 2, 2, 0},
                                    .qp_type = TBR_QPT_RC};
        connect_queue_pair(world.qps[at] = tbr_qp_new(pd, &init, NULL, 0), gid, 0);
        world.ahs[at] = address_handle(pd, at ? own_gid : gid);
    }
    init.srq = world.srq, init.qp_type = TBR_QPT_UD;
    open_for_datagrams(world.ud = tbr_qp_new(pd, &init, NULL, 0), 0);
    tbr_mailbox *mailbox =
        tbr_mailbox_new(world.qps[1], world.mailbox, SLOTS, SLOT_BYTES, &(uint32_t){0});
    tbr_mailbox_start(mailbox, 1);
    while (input.left)
        step(&world, &input);
    tbr_device_detach(world.device, gid);
    tbr_mailbox_free(mailbox);
    tbr_device_free(world.device);
    tbr_engine_free(engine);
    free(world.mailbox);
    free(memory);
    return 0;
}
