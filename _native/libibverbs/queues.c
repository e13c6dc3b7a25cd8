/* Completion queues, and shared receive queues. */
#include "library.h"

#define SAME_PLACE(field) (offsetof(struct tbr_wc, field) == offsetof(struct ibv_wc, field))
_Static_assert(sizeof(struct tbr_wc) == sizeof(struct ibv_wc) && SAME_PLACE(byte_len) &&
                   SAME_PLACE(imm_data) && SAME_PLACE(wc_flags),
               "completions are polled straight into the program's array");

static tbr_cq *own_cq(struct ibv_cq *cq)
{
    return ((struct cq *)cq)->own;
}

EXPORTED struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cq_context,
                                      struct ibv_comp_channel *channel, int vector)
{
    if (vector < 0 || vector >= context->num_comp_vectors)
        return fail_new(EINVAL, NULL);
    struct context *ours = context_of(context);
    struct cq *cq = calloc(1, sizeof *cq);
    if (!cq || check_owner(context) ||
        !(cq->own = tbr_cq_new(ours->host->device, entries, ours->alarms, (uintptr_t)cq)))
        return fail_new(errno, cq);
    cq->ibv = (struct ibv_cq){context, channel, cq_context, .cqe = entries, UNLOCKED};
    if (channel)
        tbr_cq_set_channel(cq->own, ((struct channel *)channel)->own);
    return &cq->ibv;
}

EXPORTED int ibv_resize_cq(struct ibv_cq *cq, int entries)
{
    int error = check_owner(cq->context) ? EIO : tbr_cq_resize(own_cq(cq), entries);
    if (!error)
        cq->cqe = entries;
    return fail(error);
}

EXPORTED int ibv_destroy_cq(struct ibv_cq *cq)
{
    int error = check_owner(cq->context) ? EIO : tbr_cq_free(own_cq(cq));
    if (error)
        return fail(error);
    const struct cq *ours = (struct cq *)cq;
    await_acknowledgements(&cq->mutex, &cq->cond, &cq->comp_events_completed,
                           ours->completion_events);
    await_acknowledgements(&cq->mutex, &cq->cond, &cq->async_events_completed, ours->async_events);
    free(cq);
    return 0;
}

int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *completions)
{
    return check_owner(cq->context) ? -EIO : tbr_cq_poll(own_cq(cq), count, (void *)completions);
}

int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
    if (check_owner(cq->context))
        return EIO;
    tbr_cq_arm(own_cq(cq), solicited_only);
    return 0;
}

static tbr_srq *own_srq(struct ibv_srq *srq)
{
    return ((struct srq *)srq)->own;
}

EXPORTED struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
    struct srq *srq = calloc(1, sizeof *srq);
    if (!srq || check_owner(pd->context) ||
        !(srq->own = tbr_srq_new(((struct pd *)pd)->own, init->attr.max_wr, init->attr.max_sge,
                                 context_of(pd->context)->alarms, (uintptr_t)srq)))
        return fail_new(errno, srq);
    srq->ibv = (struct ibv_srq){pd->context, init->srq_context, pd, UNLOCKED};
    init->attr.max_sge += !init->attr.max_sge;
    return &srq->ibv;
}

EXPORTED int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask)
{
    struct tbr_srq_attr ours = {attr->max_wr, attr->max_sge, attr->srq_limit};
    return check_owner(srq->context) ? EIO
                                     : fail(tbr_srq_modify(own_srq(srq), &ours, (unsigned)mask));
}

EXPORTED int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr)
{
    struct tbr_srq_attr ours;
    if (check_owner(srq->context))
        return EIO;
    tbr_srq_query(own_srq(srq), &ours);
    *attr = (struct ibv_srq_attr){ours.max_wr, ours.max_sge, ours.srq_limit};
    return 0;
}

EXPORTED int ibv_destroy_srq(struct ibv_srq *srq)
{
    int error = check_owner(srq->context) ? EIO : tbr_srq_free(own_srq(srq));
    if (error)
        return fail(error);
    await_acknowledgements(&srq->mutex, &srq->cond, &srq->events_completed,
                           ((struct srq *)srq)->async_events);
    free(srq);
    return 0;
}
