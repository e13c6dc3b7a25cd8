/* Queue pairs. */
#include <stdio.h>

#include "library.h"

_Static_assert(sizeof(struct tbr_sge) == sizeof(struct ibv_sge) &&
                   offsetof(struct tbr_sge, lkey) == offsetof(struct ibv_sge, lkey) &&
                   sizeof(struct tbr_qp_cap) == sizeof(struct ibv_qp_cap),
               "lists and capacities are passed as they are");

enum { BATCH = 32 };

struct qp {
    struct ibv_qp ibv;
    tbr_qp *own;
    struct ibv_qp_init_attr init;
    struct ibv_ah_attr path; /* most of it means nothing here, but a query returns it */
};

#define PLAIN_FIELDS(X) \
    X(qp_state) \
    X(qp_access_flags) \
    X(pkey_index) \
    X(port_num) \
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
    if (init->qp_type != IBV_QPT_RC || init->srq)
        return fail_new(EOPNOTSUPP, NULL);
    if (!init->send_cq || !init->recv_cq)
        return fail_new(EINVAL, NULL);
    struct qp *qp = calloc(1, sizeof *qp);
    if (!qp || check_owner(pd->context) ||
        !(qp->own = tbr_qp_new(((struct pd *)pd)->own, ((struct cq *)init->send_cq)->own,
                               ((struct cq *)init->recv_cq)->own, (void *)&init->cap,
                               init->sq_sig_all, context_of(pd->context)->alarms, (uintptr_t)qp)))
        return fail_new(errno, qp);
    qp->init = *init;
    qp->ibv =
        (struct ibv_qp){pd->context,          init->qp_context, pd,
                        init->send_cq,        init->recv_cq,    .qp_num = tbr_qp_number(qp->own),
                        .qp_type = IBV_QPT_RC};
    return &qp->ibv;
}

EXPORTED int ibv_destroy_qp(struct ibv_qp *qp)
{
    if (check_owner(qp->context))
        return EIO;
    tbr_qp_free(own_qp(qp));
    free(qp);
    return 0;
}

/* Like a RoCE card, which resolves its peer's address then, it may wait in the step to RTR. */
EXPORTED int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
    struct tbr_qp_attr ours = {.is_global = attr->ah_attr.is_global,
                               .sgid_index = attr->ah_attr.grh.sgid_index};
#define COPY_IN(field) ours.field = (uint32_t)attr->field;
    PLAIN_FIELDS(COPY_IN)
    memcpy(ours.dgid, attr->ah_attr.grh.dgid.raw, sizeof ours.dgid);
    bool finds_peer = (mask & IBV_QP_AV) && ours.is_global && qp->state == IBV_QPS_INIT;
    if ((mask & IBV_QP_AV) && !ours.is_global)
        fputs("aiotbrdma: peers are named by GID, so give the program a GID index: 0 or 1\n",
              stderr);
    int error = check_owner(qp->context);
    if (!error && finds_peer)
        error = host_reach(attr->ah_attr.grh.dgid.raw);
    if (error || (error = tbr_qp_modify(own_qp(qp), &ours, (unsigned)mask)))
        return fail(error);
    if (mask & IBV_QP_STATE)
        qp->state = attr->qp_state;
    if (finds_peer) {
        ((struct qp *)qp)->path = attr->ah_attr;
        /* The connection may have ended in between, and the queue pair must not wait for ever. */
        host_reach(attr->ah_attr.grh.dgid.raw);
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

/* Only the last word of a write is stored in order. */
EXPORTED int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode opcode,
                                        uint32_t flags)
{
    (void)qp, (void)opcode, (void)flags;
    return 0;
}

static struct tbr_wr translate(const struct ibv_send_wr *wr)
{
    struct tbr_wr ours = {wr->wr_id,
                          (void *)wr->sg_list,
                          (uint32_t)wr->num_sge,
                          wr->opcode,
                          wr->send_flags,
                          wr->imm_data,
                          .rkey = wr->wr.rdma.rkey,
                          .remote_addr = wr->wr.rdma.remote_addr};
    if (wr->opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
        ours.rkey = wr->wr.atomic.rkey;
        ours.compare_add = wr->wr.atomic.compare_add;
        ours.swap = wr->wr.atomic.swap;
    }
    return ours;
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr)
{
    int error = check_owner(qp->context);
    while (wr && !error) {
        struct tbr_wr batch[BATCH];
        unsigned count = 0, posted;
        for (const struct ibv_send_wr *next = wr; next && count < BATCH; next = next->next)
            batch[count++] = translate(next);
        error = tbr_qp_post_send(own_qp(qp), batch, count, &posted);
        while (posted--)
            wr = wr->next;
    }
    if (error && bad_wr)
        *bad_wr = wr;
    return fail(error);
}

int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    int error = check_owner(qp->context);
    while (wr && !error) {
        struct tbr_wr ours = {wr->wr_id, (void *)wr->sg_list, .num_sge = (uint32_t)wr->num_sge};
        if (!(error = tbr_qp_post_recv(own_qp(qp), &ours, 1, &(unsigned){0})))
            wr = wr->next;
    }
    if (error && bad_wr)
        *bad_wr = wr;
    return fail(error);
}
