/* Completion channels, asynchronous events, and the acknowledgements that destroying waits for. */
#include "library.h"

static void acknowledge(pthread_mutex_t *mutex, pthread_cond_t *cond, uint32_t *acknowledged,
                        unsigned count)
{
    pthread_mutex_lock(mutex);
    *acknowledged += count;
    pthread_cond_broadcast(cond);
    pthread_mutex_unlock(mutex);
}

void await_acknowledgements(pthread_mutex_t *mutex, pthread_cond_t *cond,
                            const uint32_t *acknowledged, uint32_t taken)
{
    pthread_mutex_lock(mutex);
    while ((int32_t)(taken - *acknowledged) > 0)
        pthread_cond_wait(cond, mutex);
    pthread_mutex_unlock(mutex);
}

/* ---- Completion events ---- */

static void count_completion_event(const struct tbr_event *event)
{
    ((struct cq *)(uintptr_t)event->tag)->completion_events++;
}

EXPORTED struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct channel *channel = malloc(sizeof *channel);
    if (!channel || check_owner(context) ||
        !(channel->own = tbr_events_new(context_of(context)->host->device, count_completion_event)))
        return fail_new(errno, channel);
    channel->ibv = (struct ibv_comp_channel){context, tbr_events_fd(channel->own), 0};
    return &channel->ibv;
}

EXPORTED int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    int error =
        check_owner(channel->context) ? EIO : tbr_events_free(((struct channel *)channel)->own);
    if (!error)
        free(channel);
    return fail(error);
}

EXPORTED int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq,
                              void **cq_context)
{
    struct tbr_event event;
    if (check_owner(channel->context) ||
        fail(tbr_events_take(((struct channel *)channel)->own, &event)))
        return -1;
    *cq = (struct ibv_cq *)(uintptr_t)event.tag;
    *cq_context = (*cq)->cq_context;
    return 0;
}

EXPORTED void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
    acknowledge(&cq->mutex, &cq->cond, &cq->comp_events_completed, count);
}

/* ---- Asynchronous events ---- */

void count_async_event(const struct tbr_event *event)
{
    void *subject = (void *)(uintptr_t)event->tag;
    if (event->type == TBR_EVENT_CQ_ERR)
        ((struct cq *)subject)->async_events++;
    else if (event->type == TBR_EVENT_SRQ_LIMIT_REACHED)
        ((struct srq *)subject)->async_events++;
    else
        ((struct qp *)subject)->async_events++;
}

EXPORTED int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
    struct tbr_event ours;
    if (check_owner(context) || fail(tbr_events_take(context_of(context)->alarms, &ours)))
        return -1;
    /* Every member of the union is a pointer. */
    *event = (struct ibv_async_event){.element.qp = (void *)(uintptr_t)ours.tag,
                                      .event_type = (enum ibv_event_type)ours.type};
    return 0;
}

EXPORTED void ibv_ack_async_event(struct ibv_async_event *event)
{
    struct ibv_cq *cq = event->element.cq;
    struct ibv_srq *srq = event->element.srq;
    struct ibv_qp *qp = event->element.qp;
    if (event->event_type == IBV_EVENT_CQ_ERR)
        acknowledge(&cq->mutex, &cq->cond, &cq->async_events_completed, 1);
    else if (event->event_type == IBV_EVENT_SRQ_LIMIT_REACHED)
        acknowledge(&srq->mutex, &srq->cond, &srq->events_completed, 1);
    else
        acknowledge(&qp->mutex, &qp->cond, &qp->events_completed, 1);
}
