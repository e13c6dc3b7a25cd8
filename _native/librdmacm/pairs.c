/* The queue pair of an id, with the queues that are made for it. */
#include "manager.h"

struct ibv_ah_attr path_to_peer(const struct id *id)
{
    return (struct ibv_ah_attr){
        .grh = {id->path.dgid, .hop_limit = id->path.hop_limit, .traffic_class = id->traffic_class},
        .is_global = 1,
        .port_num = 1};
}

static int datagram_attr(struct ibv_qp_attr *attr)
{
    attr->qkey = RDMA_UDP_QKEY;
    return attr->qp_state == IBV_QPS_INIT  ? IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY
           : attr->qp_state == IBV_QPS_RTS ? IBV_QP_SQ_PSN
                                           : 0;
}

/* Until a listener accepts, it is taken to grant what the request asks for. */
static int reliable_attr(const struct id *id, struct ibv_qp_attr *attr)
{
    const struct host_terms *ours = &id->ours, *theirs = &id->theirs;
    uint8_t answers = id->has_terms ? ours->responder_resources : theirs->initiator_depth;
    uint8_t asks = id->has_terms ? ours->initiator_depth : theirs->responder_resources;
    if (attr->qp_state == IBV_QPS_INIT) {
        if (id->stage == HAS_PEER)
            attr->qp_access_flags =
                IBV_ACCESS_REMOTE_WRITE | (answers || theirs->initiator_depth
                                               ? IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC
                                               : 0);
        return IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    }
    if (attr->qp_state == IBV_QPS_RTR) {
        attr->ah_attr = path_to_peer(id);
        attr->path_mtu = IBV_MTU_4096;
        attr->dest_qp_num = theirs->qp_num;
        attr->max_dest_rd_atomic = answers;
        return IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    }
    attr->timeout = id->ack_timeout;
    /* The requester chooses the retries for both ends, and each the other's waits for a receive. */
    attr->retry_cnt = ours->retry_count | theirs->retry_count;
    attr->rnr_retry = theirs->rnr_retry_count;
    attr->max_rd_atomic = asks;
    return IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
           IBV_QP_MAX_QP_RD_ATOMIC;
}

EXPORTED int rdma_init_qp_attr(struct rdma_cm_id *cm, struct ibv_qp_attr *attr, int *mask)
{
    const struct id *id = id_of(cm);
    enum ibv_qp_state state = attr->qp_state;
    if (!cm->verbs || state < IBV_QPS_INIT || state > IBV_QPS_RTS ||
        (is_reliable(id) && state != IBV_QPS_INIT && id->stage != HAS_PEER))
        return fail(EINVAL);
    *attr = (struct ibv_qp_attr){.qp_state = state, .port_num = 1};
    *mask = IBV_QP_STATE | (is_reliable(id) ? reliable_attr(id, attr) : datagram_attr(attr));
    return 0;
}

static int bring(struct id *id, struct ibv_qp *qp, enum ibv_qp_state goal)
{
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= goal; state++) {
        struct ibv_qp_attr attr = {.qp_state = state};
        int mask;
        if (rdma_init_qp_attr(&id->cm, &attr, &mask) || fail(ibv_modify_qp(qp, &attr, mask)))
            return -1;
    }
    return 0;
}

int pair_connect(struct id *id)
{
    return id->cm.qp && is_reliable(id) ? bring(id, id->cm.qp, IBV_QPS_RTS) : 0;
}

void pair_fail(struct id *id)
{
    int error = errno;
    if (id->cm.qp && is_reliable(id))
        ibv_modify_qp(id->cm.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
    errno = error;
}

/* ---- Making and destroying ---- */

/* A queue that the program does not give is made, with a channel, and belongs to the id. */
static bool make_queue(struct rdma_cm_id *cm, struct ibv_cq **given, uint32_t entries,
                       struct ibv_cq **cq, struct ibv_comp_channel **channel)
{
    if (!*given && !*cq && entries && (*channel = ibv_create_comp_channel(cm->verbs)))
        *cq = ibv_create_cq(cm->verbs, (int)entries, cm, *channel, 0);
    *given = *given ? *given : *cq;
    return *given || (errno = entries ? errno : EINVAL, false);
}

static void destroy_queue(struct ibv_cq **cq, struct ibv_comp_channel **channel)
{
    int error = errno;
    if (*cq)
        ibv_destroy_cq(*cq);
    if (*channel)
        ibv_destroy_comp_channel(*channel);
    *cq = NULL;
    *channel = NULL;
    errno = error;
}

EXPORTED void rdma_destroy_qp(struct rdma_cm_id *cm)
{
    int error = errno;
    if (cm->qp)
        ibv_destroy_qp(cm->qp);
    cm->qp = NULL;
    destroy_queue(&cm->send_cq, &cm->send_cq_channel);
    destroy_queue(&cm->recv_cq, &cm->recv_cq_channel);
    errno = error;
}

EXPORTED int rdma_create_qp(struct rdma_cm_id *cm, struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
    pd = pd ? pd : cm->pd;
    if (cm->qp || !pd || pd->context != cm->verbs)
        return fail(EINVAL);
    init->srq = init->srq ? init->srq : cm->srq;
    if (!make_queue(cm, &init->send_cq, init->cap.max_send_wr, &cm->send_cq,
                    &cm->send_cq_channel) ||
        !make_queue(cm, &init->recv_cq, init->cap.max_recv_wr, &cm->recv_cq,
                    &cm->recv_cq_channel) ||
        !(cm->qp = ibv_create_qp(pd, init)) ||
        bring(id_of(cm), cm->qp, is_reliable(id_of(cm)) ? IBV_QPS_INIT : IBV_QPS_RTS)) {
        rdma_destroy_qp(cm);
        return -1;
    }
    cm->pd = pd;
    return 0;
}

/* The extended records begin as the plain ones do. */

EXPORTED int rdma_create_qp_ex(struct rdma_cm_id *cm, struct ibv_qp_init_attr_ex *init)
{
    if (init->comp_mask & ~(uint32_t)IBV_QP_INIT_ATTR_PD)
        return fail(EOPNOTSUPP);
    return rdma_create_qp(cm, init->comp_mask ? init->pd : NULL, (struct ibv_qp_init_attr *)init);
}

EXPORTED int rdma_create_srq(struct rdma_cm_id *cm, struct ibv_pd *pd,
                             struct ibv_srq_init_attr *init)
{
    pd = pd ? pd : cm->pd;
    if (cm->srq || !pd || pd->context != cm->verbs)
        return fail(EINVAL);
    return (cm->srq = ibv_create_srq(pd, init)) ? 0 : -1;
}

EXPORTED int rdma_create_srq_ex(struct rdma_cm_id *cm, struct ibv_srq_init_attr_ex *init)
{
    if (!(init->comp_mask & IBV_SRQ_INIT_ATTR_TYPE) || init->srq_type != IBV_SRQT_BASIC)
        return fail(init->comp_mask & IBV_SRQ_INIT_ATTR_TYPE ? EOPNOTSUPP : EINVAL);
    return rdma_create_srq(cm, init->comp_mask & IBV_SRQ_INIT_ATTR_PD ? init->pd : NULL,
                           (struct ibv_srq_init_attr *)init);
}

EXPORTED void rdma_destroy_srq(struct rdma_cm_id *cm)
{
    ibv_destroy_srq(cm->srq);
    cm->srq = NULL;
}
