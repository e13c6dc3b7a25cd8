/* The life of a queue pair: making it, its states, and failing. */
#include "device.h"

enum { FIRST_NUMBER = 0x11, LAST_NUMBER = 0xfffffe, LEAST_INLINE = 64, LARGEST_MTU = 5 };

void qp_schedule(tbr_qp *qp)
{
    list_append_once(&qp->device->runnable, &qp->runnable_node);
}

void qp_set_deadline(tbr_qp *qp, uint64_t *deadline, uint64_t delay_ns)
{
    *deadline = os_now() + delay_ns;
    list_append_once(&qp->device->timed, &qp->timed_node);
    device_wake_by(qp->device, *deadline);
}

void qp_alarm_for(tbr_qp *qp, uint8_t status)
{
    int event = status == TBR_WC_REM_ACCESS_ERR    ? TBR_EVENT_QP_ACCESS_ERR
                : status == TBR_WC_REM_INV_REQ_ERR ? TBR_EVENT_QP_REQ_ERR
                                                   : TBR_EVENT_QP_FATAL;
    events_raise(qp->alarms, event, qp->tag);
}

/* Parts from the partner. Afterwards neither the engine nor the peer touches memory for it. */
static void end_generation(tbr_qp *qp, uint8_t status)
{
    if (qp->channel) {
        qp->responder.acknowledged -= qp->responder.has_enclosed_ack;
        responder_acknowledge(qp, TBR_WC_SUCCESS);
        requester_stop(qp);
        responder_stop(qp);
        tbr_gate_remove(qp->channel->peer->incoming, qp->generation);
        control_send(qp, (struct control){.type = CONTROL_GONE, .status = status});
        struct qp_channel *channel = qp->channel;
        channel->qp = NULL;
        qp->channel = NULL;
        qp_channel_advance(channel);
    }
    table_remove(&qp->device->generations, qp->generation);
    qp->generation = 0;
    qp->partner = (struct partner){0};
    qp->is_unreachable = false;
    list_remove(&qp->timed_node);
    list_remove(&qp->waiting_node);
    list_remove(&qp->crowded_node);
    list_remove(&qp->replying_node);
}

void qp_fail(tbr_qp *qp, uint8_t status)
{
    bool had_failed = qp->attr.qp_state == TBR_QPS_ERR;
    end_generation(qp, status);
    qp->attr.qp_state = TBR_QPS_ERR;
    requester_flush(qp, true);
    responder_flush(qp, true);
    if (shares_receives(qp) && !had_failed)
        events_raise(qp->alarms, TBR_EVENT_QP_LAST_WQE_REACHED, qp->tag);
}

void qp_reset(tbr_qp *qp)
{
    end_generation(qp, TBR_WC_SUCCESS);
    requester_flush(qp, false);
    responder_flush(qp, false);
    qp->attr = (struct tbr_qp_attr){0};
    qp->is_doomed = false;
}

/* ---- Making and freeing ---- */

static uint32_t mask_for(uint32_t entries)
{
    uint32_t size = 1;
    while (size < entries)
        size *= 2;
    return size - 1;
}

static bool make_queues(tbr_qp *qp)
{
    struct requester *requester = &qp->requester;
    size_t sends = (requester->mask = mask_for(qp->cap.max_send_wr)) + 1;
    return (requester->sends = malloc(sends * sizeof(struct send))) &&
           (requester->sges = malloc(sends * qp->cap.max_send_sge * sizeof(struct tbr_sge))) &&
           (requester->inline_bytes = malloc(sends * qp->cap.max_inline_data)) &&
           receives_init(&qp->own_receives, qp->pd, qp->cap.max_recv_wr, qp->cap.max_recv_sge) &&
           (qp->responder.claimed = malloc(receive_bytes(qp->receives)));
}

static void release(tbr_qp *qp)
{
    free(qp->requester.sends);
    free(qp->requester.sges);
    free(qp->requester.inline_bytes);
    free(qp->responder.claimed);
    free(qp->own_receives.entries);
    free(qp);
}

_Static_assert(TBR_MAX_QP < 1 << TBR_SLOT_SHIFT, "a slot has a number for each queue pair");

void tbr_device_take_slot(tbr_device *device, uint32_t slot)
{
    device_lock(device);
    device->slot = slot;
    device_unlock(device);
}

static int enlist(tbr_device *device, tbr_qp *qp)
{
    if (device->numbers.count >= TBR_MAX_QP)
        return refuse(ENOMEM, "a device has at most 8190 queue pairs; destroy some");
    do {
        uint32_t first = device->slot ? device->slot << TBR_SLOT_SHIFT : FIRST_NUMBER;
        uint32_t last = device->slot ? first + (1u << TBR_SLOT_SHIFT) - 1 : LAST_NUMBER;
        bool wraps = device->last_number < first || device->last_number == last;
        qp->number = device->last_number = wraps ? first : device->last_number + 1;
    } while (table_find(&device->numbers, qp->number));
    if (!make_queues(qp) || !table_insert(&device->numbers, qp->number, qp))
        return refuse(ENOMEM, "out of memory");
    list_init(&qp->runnable_node);
    list_init(&qp->timed_node);
    list_init(&qp->waiting_node);
    list_init(&qp->crowded_node);
    list_init(&qp->replying_node);
    list_append(&device->qps, &qp->node);
    events_join(qp->alarms);
    qp->pd->users++;
    qp->send_cq->users++;
    qp->recv_cq->users++;
    qp->receives->users++;
    return 0;
}

tbr_qp *tbr_qp_new(tbr_pd *pd, struct tbr_qp_init *init, tbr_events *alarms, uint64_t tag)
{
    tbr_device *device = pd->device;
    tbr_cq *send_cq = init->send_cq, *recv_cq = init->recv_cq;
    struct tbr_qp_cap *cap = &init->cap;
    if (init->qp_type < TBR_QPT_RC || init->qp_type > TBR_QPT_UD)
        return refuse_new(EOPNOTSUPP, "only IBV_QPT_RC, IBV_QPT_UC and IBV_QPT_UD are supported");
    if (init->srq && init->srq->pd->device != device)
        return refuse_new(EINVAL, "the shared receive queue belongs to another device");
    if (init->srq)
        cap->max_recv_wr = cap->max_recv_sge = 0;
    if (!send_cq || !recv_cq || send_cq->device != device || recv_cq->device != device)
        return refuse_new(EINVAL, "a queue pair needs two completion queues of its own device");
    if (larger(cap->max_send_wr, cap->max_recv_wr) > TBR_MAX_WR ||
        larger(cap->max_send_sge, cap->max_recv_sge) > TBR_MAX_SGE ||
        cap->max_inline_data > TBR_MAX_INLINE)
        return refuse_new(EINVAL, "a queue holds at most 65536 requests, each of 32 entries or of "
                                  "1024 inline bytes");
    tbr_qp *qp = malloc(sizeof *qp);
    if (!qp)
        return refuse_new(ENOMEM, "out of memory");
    cap->max_send_sge += !cap->max_send_sge;
    cap->max_recv_sge += !cap->max_recv_sge && !init->srq;
    cap->max_inline_data = (uint32_t)larger(cap->max_inline_data, LEAST_INLINE);
    *qp = (tbr_qp){device,
                   pd,
                   send_cq,
                   recv_cq,
                   alarms,
                   tag,
                   .receives = init->srq ? init->srq : &qp->own_receives,
                   .type = init->qp_type,
                   .cap = *cap,
                   .signals_all = init->signals_all};
    device_lock(device);
    int error = enlist(device, qp);
    device_unlock(device);
    if (!error)
        return qp;
    release(qp);
    errno = error;
    return NULL;
}

void tbr_qp_free(tbr_qp *qp)
{
    tbr_device *device = qp->device;
    device_lock(device);
    qp_reset(qp);
    list_remove(&qp->node);
    list_remove(&qp->runnable_node);
    table_remove(&device->numbers, qp->number);
    device->recent_qp = NULL;
    events_leave(qp->alarms, qp->tag);
    qp->pd->users--;
    qp->send_cq->users--;
    qp->recv_cq->users--;
    qp->receives->users--;
    device_unlock(device);
    release(qp);
}

uint32_t tbr_qp_number(tbr_qp *qp)
{
    return qp->number;
}

void tbr_qp_query(tbr_qp *qp, struct tbr_qp_attr *attr)
{
    device_lock(qp->device);
    *attr = qp->attr;
    device_unlock(qp->device);
}

/* ---- States ---- */

enum {
    PLACE = TBR_QP_PKEY_INDEX | TBR_QP_PORT | TBR_QP_ACCESS_FLAGS,
    PATH = TBR_QP_AV | TBR_QP_PATH_MTU | TBR_QP_DEST_QPN | TBR_QP_RQ_PSN,
    RECEIVING = PATH | TBR_QP_MAX_DEST_RD_ATOMIC | TBR_QP_MIN_RNR_TIMER,
    SENDING = TBR_QP_TIMEOUT | TBR_QP_RETRY_CNT | TBR_QP_RNR_RETRY | TBR_QP_SQ_PSN |
        TBR_QP_MAX_QP_RD_ATOMIC,
    TUNING = TBR_QP_CUR_STATE | TBR_QP_ACCESS_FLAGS | TBR_QP_MIN_RNR_TIMER,
    UC_TUNING = TBR_QP_CUR_STATE | TBR_QP_ACCESS_FLAGS,
    UD_PLACE = TBR_QP_PKEY_INDEX | TBR_QP_PORT | TBR_QP_QKEY,
    UD_TUNING = TBR_QP_CUR_STATE | TBR_QP_QKEY,
    ALTERNATE_PATH = 0x44000
};

static const struct transition {
    uint32_t type, from, to;
    unsigned needed, optional;
} transitions[] = {
    {TBR_QPT_RC, TBR_QPS_RESET, TBR_QPS_INIT, PLACE, 0},
    {TBR_QPT_RC, TBR_QPS_INIT, TBR_QPS_INIT, 0, PLACE},
    {TBR_QPT_RC, TBR_QPS_INIT, TBR_QPS_RTR, RECEIVING, TBR_QP_ACCESS_FLAGS | TBR_QP_PKEY_INDEX},
    {TBR_QPT_RC, TBR_QPS_RTR, TBR_QPS_RTS, SENDING, TUNING},
    {TBR_QPT_RC, TBR_QPS_RTS, TBR_QPS_RTS, 0, TUNING},
    {TBR_QPT_UC, TBR_QPS_RESET, TBR_QPS_INIT, PLACE, 0},
    {TBR_QPT_UC, TBR_QPS_INIT, TBR_QPS_INIT, 0, PLACE},
    {TBR_QPT_UC, TBR_QPS_INIT, TBR_QPS_RTR, PATH, TBR_QP_ACCESS_FLAGS | TBR_QP_PKEY_INDEX},
    {TBR_QPT_UC, TBR_QPS_RTR, TBR_QPS_RTS, TBR_QP_SQ_PSN, UC_TUNING},
    {TBR_QPT_UC, TBR_QPS_RTS, TBR_QPS_RTS, 0, UC_TUNING},
    {TBR_QPT_UD, TBR_QPS_RESET, TBR_QPS_INIT, UD_PLACE, 0},
    {TBR_QPT_UD, TBR_QPS_INIT, TBR_QPS_INIT, 0, UD_PLACE},
    {TBR_QPT_UD, TBR_QPS_INIT, TBR_QPS_RTR, 0, TBR_QP_PKEY_INDEX | TBR_QP_QKEY},
    {TBR_QPT_UD, TBR_QPS_RTR, TBR_QPS_RTS, TBR_QP_SQ_PSN, UD_TUNING},
    {TBR_QPT_UD, TBR_QPS_RTS, TBR_QPS_RTS, 0, UD_TUNING},
};

static int check_transition(uint32_t type, uint32_t from, uint32_t to, unsigned fields)
{
    if (to == TBR_QPS_SQD || (fields & ALTERNATE_PATH))
        return refuse(EOPNOTSUPP, "neither the state SQD nor alternate paths are supported");
    struct transition found = {0};
    for (size_t at = 0; at < sizeof transitions / sizeof *transitions; at++)
        if (transitions[at].type == type && transitions[at].from == from &&
            transitions[at].to == to)
            found = transitions[at];
    if (!found.to && to != TBR_QPS_RESET && to != TBR_QPS_ERR)
        return refuse(EINVAL,
                      "states go from RESET to INIT, RTR and RTS, and from any to RESET or ERR");
    if (found.needed & ~fields)
        return refuse(EINVAL,
                      "the mask lacks an attribute that this state needs; see ibv_modify_qp(3)");
    if (fields & ~(found.needed | found.optional | TBR_QP_STATE))
        return refuse(
            EINVAL, "the mask has an attribute that this state cannot take; see ibv_modify_qp(3)");
    return 0;
}

#define FIELD(flag, name, low, high) \
    {TBR_QP_##flag, offsetof(struct tbr_qp_attr, name), low, high, #name " is out of range"}

static const struct field {
    unsigned flag;
    size_t offset;
    uint32_t low, high;
    const char *complaint;
} fields_of_attr[] = {
    FIELD(ACCESS_FLAGS, qp_access_flags, 0, UINT32_MAX),
    FIELD(PKEY_INDEX, pkey_index, 0, 0),
    FIELD(QKEY, qkey, 0, UINT32_MAX),
    FIELD(PORT, port_num, 1, TBR_PORTS),
    FIELD(AV, sgid_index, 0, TBR_GIDS - 1),
    FIELD(AV, is_global, 0, UINT32_MAX),
    FIELD(PATH_MTU, path_mtu, 1, LARGEST_MTU),
    FIELD(DEST_QPN, dest_qp_num, 0, 0xffffff),
    FIELD(TIMEOUT, timeout, 0, 31),
    FIELD(RETRY_CNT, retry_cnt, 0, 7),
    FIELD(RNR_RETRY, rnr_retry, 0, 7),
    FIELD(MIN_RNR_TIMER, min_rnr_timer, 0, 31),
    FIELD(RQ_PSN, rq_psn, 0, UINT32_MAX),
    FIELD(SQ_PSN, sq_psn, 0, UINT32_MAX),
    FIELD(MAX_QP_RD_ATOMIC, max_rd_atomic, 0, TBR_MAX_RD_ATOMIC),
    FIELD(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, 0, TBR_MAX_RD_ATOMIC),
};

static int merge(struct tbr_qp_attr *merged, const struct tbr_qp_attr *given, unsigned fields)
{
    for (size_t at = 0; at < sizeof fields_of_attr / sizeof *fields_of_attr; at++) {
        const struct field *field = &fields_of_attr[at];
        if (!(fields & field->flag))
            continue;
        uint32_t value;
        memcpy(&value, (const char *)given + field->offset, sizeof value);
        if (value < field->low || value > field->high)
            return refuse(EINVAL, field->complaint);
        memcpy((char *)merged + field->offset, &value, sizeof value);
    }
    if (!(fields & TBR_QP_AV))
        return 0;
    memcpy(merged->dgid, given->dgid, sizeof merged->dgid);
    return given->is_global ? 0
                            : refuse(EINVAL, "a peer is named by its GID; set is_global and dgid");
}

static int modify(tbr_qp *qp, const struct tbr_qp_attr *given, unsigned fields)
{
    tbr_device *device = qp->device;
    struct tbr_qp_attr attr = qp->attr;
    if (fields & TBR_QP_STATE)
        attr.qp_state = given->qp_state;
    int error = device->is_stopping
                    ? refuse(EBADF, "the device is closed")
                    : check_transition(qp->type, qp->attr.qp_state, attr.qp_state, fields);
    if (error || (error = merge(&attr, given, fields)))
        return error;
    if (attr.qp_state == TBR_QPS_ERR) {
        qp_fail(qp, TBR_WC_SUCCESS);
        return 0;
    }
    bool connects = attr.qp_state == TBR_QPS_RTR && qp->type != TBR_QPT_UD;
    if (connects) {
        uint32_t generation = ++device->last_generation | FIRST_GENERATION;
        if (!table_insert(&device->generations, generation, qp))
            return refuse(ENOMEM, "out of memory");
        qp->generation = generation;
    }
    bool changes_access = attr.qp_access_flags != qp->attr.qp_access_flags;
    qp->attr = attr;
    if (attr.qp_state == TBR_QPS_RESET)
        qp_reset(qp);
    else if (connects)
        peers_lend_channel(qp);
    else if (changes_access && qp->channel)
        control_greet(qp, 0);
    return 0;
}

int tbr_qp_modify(tbr_qp *qp, const struct tbr_qp_attr *attr, unsigned fields)
{
    device_lock(qp->device);
    int error = modify(qp, attr, fields);
    device_unlock(qp->device);
    return error;
}
