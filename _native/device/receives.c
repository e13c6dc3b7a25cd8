/* Queues of posted receives: a queue pair's own, and shared ones. A queue pair claims the oldest
 * when a message comes, and keeps it until that has arrived whole. */
#include "device.h"

size_t receive_bytes(const tbr_srq *queue)
{
    return sizeof(struct receive) + queue->attr.max_sge * sizeof(struct tbr_sge);
}

static struct receive *receive_at(const tbr_srq *queue, uint32_t position)
{
    size_t index = queue->first + position;
    index -= index < queue->attr.max_wr ? 0 : queue->attr.max_wr;
    return (void *)(queue->entries + index * receive_bytes(queue));
}

static void copy_receive(struct receive *target, uint64_t wr_id, const struct tbr_sge *sges,
                         uint32_t count)
{
    *target = (struct receive){wr_id, count};
    for (uint32_t at = 0; at < count; at++)
        target->sges[at] = sges[at];
}

static bool resize(tbr_srq *queue, uint32_t max_wr)
{
    size_t each = receive_bytes(queue);
    uint8_t *entries = malloc(larger(max_wr, 1) * each);
    if (!entries)
        return false;
    for (uint32_t at = 0; at < queue->count; at++)
        memcpy(entries + at * each, receive_at(queue, at), each);
    free(queue->entries);
    queue->entries = entries;
    queue->first = 0;
    queue->attr.max_wr = max_wr;
    return true;
}

bool receives_init(tbr_srq *queue, tbr_pd *pd, uint32_t max_wr, uint32_t max_sge)
{
    *queue = (tbr_srq){pd, .attr.max_sge = max_sge};
    list_init(&queue->waiting);
    return resize(queue, max_wr);
}

/* ---- Consuming ---- */

bool receives_claim(tbr_qp *qp)
{
    tbr_srq *queue = qp->receives;
    if (qp->responder.has_claimed)
        return true;
    if (!queue->count) {
        list_append_once(&queue->waiting, &qp->waiting_node);
        return false;
    }
    const struct receive *oldest = receive_at(queue, 0);
    copy_receive(qp->responder.claimed, oldest->wr_id, oldest->sges, oldest->num_sge);
    queue->first = queue->first + 1 < queue->attr.max_wr ? queue->first + 1 : 0;
    if (--queue->count < queue->attr.srq_limit) {
        queue->attr.srq_limit = 0;
        events_raise(queue->alarms, TBR_EVENT_SRQ_LIMIT_REACHED, queue->tag);
    }
    if (!queue->count && qp->type == TBR_QPT_UD)
        queue->emptied_at = os_now();
    return qp->responder.has_claimed = true;
}

/* How many receives the partner can count on. None of a shared queue, which others may take. */
uint32_t receives_credit(const tbr_qp *qp)
{
    return shares_receives(qp) ? 0 : qp->receives->count + qp->responder.has_claimed;
}

static void release(tbr_qp *qp)
{
    assert(qp->responder.has_claimed && qp->device->receives_pending);
    qp->responder.has_claimed = false;
    qp->device->receives_pending--;
}

void receives_complete(tbr_qp *qp, struct tbr_wc completion, bool is_solicited)
{
    release(qp);
    completion.wr_id = qp->responder.claimed->wr_id;
    cq_add(qp->recv_cq, qp, completion, is_solicited);
}

void receives_flush(tbr_qp *qp, bool reports)
{
    while (qp->responder.has_claimed || (qp->own_receives.count && receives_claim(qp))) {
        if (reports)
            receives_complete(
                qp, (struct tbr_wc){.status = TBR_WC_WR_FLUSH_ERR, .opcode = TBR_WC_RECV}, false);
        else
            release(qp);
    }
    qp->own_receives.emptied_at = 0;
}

/* ---- Posting ---- */

static int post(tbr_srq *queue, const struct tbr_wr *wr, bool one_is_claimed)
{
    if (wr->num_sge > queue->attr.max_sge)
        return refuse(EINVAL, "the list is longer than the queue's max_recv_sge or max_sge");
    if (queue->count + one_is_claimed >= queue->attr.max_wr)
        return refuse(ENOMEM, "the receive queue is full; wait for completions, or raise "
                              "max_recv_wr or max_wr");
    copy_receive(receive_at(queue, queue->count++), wr->wr_id, wr->sg_list, wr->num_sge);
    queue->pd->device->receives_pending++;
    FOR_EACH (tbr_qp, qp, &queue->waiting, waiting_node) {
        list_remove(&qp->waiting_node);
        qp_schedule(qp);
    }
    return 0;
}

static int post_own(tbr_qp *qp, const struct tbr_wr *wr)
{
    if (shares_receives(qp))
        return refuse(EINVAL, "the queue pair has a shared receive queue; post to that");
    if (qp->attr.qp_state == TBR_QPS_RESET)
        return refuse(EINVAL, "the queue pair cannot receive yet; bring it to INIT first");
    int error = post(qp->receives, wr, qp->responder.has_claimed);
    if (qp->attr.qp_state == TBR_QPS_ERR)
        receives_flush(qp, true);
    return error;
}

int tbr_qp_post_recv(tbr_qp *qp, const struct tbr_wr *requests, unsigned count, unsigned *posted)
{
    int error = 0;
    device_lock(qp->device);
    for (*posted = 0; *posted < count && !(error = post_own(qp, &requests[*posted]));)
        ++*posted;
    device_unlock(qp->device);
    return error;
}

int tbr_srq_post_recv(tbr_srq *srq, const struct tbr_wr *requests, unsigned count, unsigned *posted)
{
    int error = 0;
    device_lock(srq->pd->device);
    for (*posted = 0; *posted < count && !(error = post(srq, &requests[*posted], false));)
        ++*posted;
    device_unlock(srq->pd->device);
    return error;
}

/* ---- Shared queues ---- */

#define SIZES "a shared receive queue holds 1 to 65536 requests, each of at most 32 entries"

tbr_srq *tbr_srq_new(tbr_pd *pd, uint32_t max_wr, uint32_t max_sge, tbr_events *alarms,
                     uint64_t tag)
{
    if (!max_wr || max_wr > TBR_MAX_WR || max_sge > TBR_MAX_SGE)
        return refuse_new(EINVAL, SIZES);
    tbr_srq *srq = malloc(sizeof *srq);
    if (!srq || !receives_init(srq, pd, max_wr, max_sge + !max_sge)) {
        free(srq);
        return refuse_new(ENOMEM, "out of memory");
    }
    srq->tag = tag;
    device_lock(pd->device);
    events_join(srq->alarms = alarms);
    list_append(&pd->device->srqs, &srq->node);
    pd->users++;
    device_unlock(pd->device);
    return srq;
}

int tbr_srq_free(tbr_srq *srq)
{
    tbr_device *device = srq->pd->device;
    device_lock(device);
    bool is_used = srq->users;
    if (!is_used) {
        list_remove(&srq->node);
        events_leave(srq->alarms, srq->tag);
        device->receives_pending -= srq->count;
        srq->pd->users--;
    }
    device_unlock(device);
    if (is_used)
        return refuse(EBUSY, "a queue pair still uses the receive queue; destroy that first");
    free(srq->entries);
    free(srq);
    return 0;
}

static int modify(tbr_srq *srq, const struct tbr_srq_attr *attr, unsigned fields)
{
    uint32_t max_wr = (fields & TBR_SRQ_MAX_WR ? attr : &srq->attr)->max_wr;
    uint32_t limit = (fields & TBR_SRQ_LIMIT ? attr : &srq->attr)->srq_limit;
    if (fields & ~(unsigned)(TBR_SRQ_MAX_WR | TBR_SRQ_LIMIT))
        return refuse(EINVAL, "the mask may have IBV_SRQ_MAX_WR and IBV_SRQ_LIMIT");
    if (!max_wr || max_wr > TBR_MAX_WR)
        return refuse(EINVAL, SIZES);
    if (max_wr < larger(limit, srq->count))
        return refuse(EINVAL, "max_wr must cover both the limit and the receives that are posted");
    if (max_wr != srq->attr.max_wr && !resize(srq, max_wr))
        return refuse(ENOMEM, "out of memory");
    srq->attr.srq_limit = limit;
    return 0;
}

int tbr_srq_modify(tbr_srq *srq, const struct tbr_srq_attr *attr, unsigned fields)
{
    device_lock(srq->pd->device);
    int error = modify(srq, attr, fields);
    device_unlock(srq->pd->device);
    return error;
}

void tbr_srq_query(tbr_srq *srq, struct tbr_srq_attr *attr)
{
    device_lock(srq->pd->device);
    *attr = srq->attr;
    device_unlock(srq->pd->device);
}
