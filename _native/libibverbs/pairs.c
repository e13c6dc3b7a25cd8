/* Queue pairs. */
#include "library.h"

_Static_assert(sizeof(struct tbr_qp_cap) == sizeof(struct ibv_qp_cap),
               "capacities are passed as they are");

#define PLAIN_FIELDS(X) \
    X(qp_state) \
    X(qp_access_flags) \
    X(pkey_index) \
    X(port_num) \
    X(qkey) \
    X(path_mtu) \
    X(dest_qp_num) \
    X(timeout) \
    X(retry_cnt) \
    X(rnr_retry) X(min_rnr_timer) X(rq_psn) X(sq_psn) X(max_rd_atomic) X(max_dest_rd_atomic)

static tbr_qp *own_qp(struct ibv_qp *qp)
{
    return ((struct qp *)qp)->own;
}

EXPORTED struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
    if (!init->send_cq || !init->recv_cq)
        return fail_new(EINVAL, NULL);
    struct tbr_qp_init ours = {((struct cq *)init->send_cq)->own, ((struct cq *)init->recv_cq)->own,
                               init->srq ? ((struct srq *)init->srq)->own : NULL,
                               .qp_type = init->qp_type, .signals_all = init->sq_sig_all};
    memcpy(&ours.cap, &init->cap, sizeof ours.cap);
    struct qp *qp = calloc(1, sizeof *qp);
    if (!qp || check_owner(pd->context) ||
        !(qp->own = tbr_qp_new(((struct pd *)pd)->own, &ours, context_of(pd->context)->alarms,
                               (uintptr_t)qp)))
        return fail_new(errno, qp);
    memcpy(&init->cap, &ours.cap, sizeof ours.cap);
    qp->init = *init;
    qp->ibv = (struct ibv_qp){pd->context,
                              init->qp_context,
                              pd,
                              init->send_cq,
                              init->recv_cq,
                              init->srq,
                              .qp_num = tbr_qp_number(qp->own),
                              .qp_type = init->qp_type,
                              UNLOCKED};
    return &qp->ibv;
}

EXPORTED int ibv_destroy_qp(struct ibv_qp *qp)
{
    if (check_owner(qp->context))
        return EIO;
    tbr_qp_free(own_qp(qp));
    await_acknowledgements(&qp->mutex, &qp->cond, &qp->events_completed,
                           ((struct qp *)qp)->async_events);
    free(qp);
    return 0;
}

/* Like a RoCE card, which resolves its peer's address then, it may wait in the step to RTR. */
EXPORTED int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    struct tbr_qp_attr ours = {.is_global = attr->ah_attr.is_global,
                               .sgid_index =
                                   own_gid_index(qp->context, attr->ah_attr.grh.sgid_index)};
#define COPY_IN(field) ours.field = (uint32_t)attr->field;
    PLAIN_FIELDS(COPY_IN)
    memcpy(ours.dgid, attr->ah_attr.grh.dgid.raw, sizeof ours.dgid);
    bool finds_peer = (mask & IBV_QP_AV) && ours.is_global && qp->state == IBV_QPS_INIT &&
                      qp->qp_type != IBV_QPT_UD;
    if (mask & IBV_QP_AV)
        advise_on(&attr->ah_attr);
    int error = check_owner(qp->context);
    if (!error && finds_peer && is_alias(ours.dgid))
        error = host_resolve(ours.dgid, ours.dest_qp_num);
    if (!error && finds_peer)
        error = host_reach(ours.dgid);
    if (error || (error = tbr_qp_modify(own_qp(qp), &ours, (unsigned)mask)))
        return fail(error);
    if (mask & IBV_QP_STATE)
        qp->state = attr->qp_state;
    if (finds_peer) {
        ((struct qp *)qp)->path = attr->ah_attr;
        /* The connection may have ended in between, and the queue pair must not wait for ever. */
        host_reach(ours.dgid);
    }
    return 0;
}

EXPORTED int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask,
                          struct ibv_qp_init_attr *init)
{
    (void)mask;
    struct tbr_qp_attr ours;
    if (check_owner(qp->context))
        return EIO;
    tbr_qp_query(own_qp(qp), &ours);
    *init = ((struct qp *)qp)->init;
    *attr = (struct ibv_qp_attr){.cap = init->cap, .ah_attr = ((struct qp *)qp)->path};
#define COPY_OUT(field) attr->field = (__typeof__(attr->field))ours.field;
    PLAIN_FIELDS(COPY_OUT)
    qp->state = attr->cur_qp_state = attr->qp_state;
    return 0;
}

/* With the flag that asks for capabilities, 1 means the whole message too. */
EXPORTED int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode opcode,
                                        uint32_t flags)
{
    (void)flags;
    return opcode == IBV_WR_RDMA_WRITE || (opcode == IBV_WR_SEND && qp->qp_type == IBV_QPT_UD);
}
