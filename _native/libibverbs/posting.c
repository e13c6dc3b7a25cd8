/* Posting chains of requests. */
#include "library.h"

_Static_assert(sizeof(struct tbr_sge) == sizeof(struct ibv_sge) &&
                   offsetof(struct tbr_sge, lkey) == offsetof(struct ibv_sge, lkey),
               "lists are passed as they are");

enum { BATCH = 32 };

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

/* These three post the start of a chain, and say how much of it. */

static int post_reliable(struct ibv_qp *qp, const struct ibv_send_wr *wr, unsigned *posted)
{
    struct tbr_wr batch[BATCH];
    unsigned count = 0;
    for (; wr && count < BATCH; wr = wr->next)
        batch[count++] = translate(wr);
    return tbr_qp_post_send(((struct qp *)qp)->own, batch, count, posted);
}

static int post_datagrams(struct ibv_qp *qp, const struct ibv_send_wr *wr, unsigned *posted)
{
    struct tbr_datagram_wr batch[BATCH];
    unsigned count = 0;
    for (; wr && count < BATCH; wr = wr->next) {
        /* Other opcodes have an address in that place. */
        bool has_ah =
            (wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM) && wr->wr.ud.ah;
        batch[count++] = (struct tbr_datagram_wr){
            translate(wr), has_ah ? ah_for((struct ah *)wr->wr.ud.ah, wr->wr.ud.remote_qpn) : NULL,
            wr->wr.ud.remote_qpn, wr->wr.ud.remote_qkey};
    }
    int error = tbr_qp_post_datagrams(((struct qp *)qp)->own, batch, count, posted);
    host_find_wanted(context_of(qp->context)->host);
    return error;
}

static int post_receives(tbr_qp *qp, tbr_srq *srq, const struct ibv_recv_wr *wr, unsigned *posted)
{
    struct tbr_wr batch[BATCH];
    unsigned count = 0;
    for (; wr && count < BATCH; wr = wr->next)
        batch[count++] =
            (struct tbr_wr){wr->wr_id, (void *)wr->sg_list, .num_sge = (uint32_t)wr->num_sge};
    return qp ? tbr_qp_post_recv(qp, batch, count, posted)
              : tbr_srq_post_recv(srq, batch, count, posted);
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr)
{
    int error = check_owner(qp->context);
    for (unsigned posted; wr && !error;) {
        error = (qp->qp_type == IBV_QPT_UD ? post_datagrams : post_reliable)(qp, wr, &posted);
        while (posted--)
            wr = wr->next;
    }
    if (error && bad_wr)
        *bad_wr = wr;
    return fail(error);
}

static int post_all_receives(struct ibv_context *context, tbr_qp *qp, tbr_srq *srq,
                             struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    int error = check_owner(context);
    for (unsigned posted; wr && !error;) {
        error = post_receives(qp, srq, wr, &posted);
        while (posted--)
            wr = wr->next;
    }
    if (error && bad_wr)
        *bad_wr = wr;
    return fail(error);
}

int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    return post_all_receives(qp->context, ((struct qp *)qp)->own, NULL, wr, bad_wr);
}

int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
    return post_all_receives(srq->context, NULL, ((struct srq *)srq)->own, wr, bad_wr);
}
