/* Completion queues and channels. */
#include "library.h"

#define SAME_PLACE(field) (offsetof(struct tbr_wc, field) == offsetof(struct ibv_wc, field))
_Static_assert(sizeof(struct tbr_wc) == sizeof(struct ibv_wc) && SAME_PLACE(byte_len) &&
                   SAME_PLACE(imm_data) && SAME_PLACE(wc_flags),
               "completions are polled straight into the program's array");

struct channel {
    struct ibv_comp_channel ibv;
    tbr_events *own;
};

static tbr_cq *own_cq(struct ibv_cq *cq)
{
    return ((struct cq *)cq)->own;
}

EXPORTED struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct channel *channel = malloc(sizeof *channel);
    if (!channel || check_owner(context) ||
        !(channel->own = tbr_events_new(context_of(context)->host->device)))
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

EXPORTED struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cq_context,
                                      struct ibv_comp_channel *channel, int vector)
{
    if (vector < 0 || vector >= context->num_comp_vectors)
        return fail_new(EINVAL, NULL);
    struct context *ours = context_of(context);
    struct cq *cq = malloc(sizeof *cq);
    if (!cq || check_owner(context) ||
        !(cq->own = tbr_cq_new(ours->host->device, entries, ours->alarms, (uintptr_t)cq)))
        return fail_new(errno, cq);
    cq->ibv = (struct ibv_cq){context,
                              channel,
                              cq_context,
                              .cqe = entries,
                              .mutex = PTHREAD_MUTEX_INITIALIZER,
                              .cond = PTHREAD_COND_INITIALIZER};
    cq->events_taken = 0;
    if (channel)
        tbr_cq_set_channel(cq->own, ((struct channel *)channel)->own, &cq->events_taken);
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
    /* Another thread may hold an event that names it. */
    pthread_mutex_lock(&cq->mutex);
    while ((int32_t)(((struct cq *)cq)->events_taken - cq->comp_events_completed) > 0)
        pthread_cond_wait(&cq->cond, &cq->mutex);
    pthread_mutex_unlock(&cq->mutex);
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
    pthread_mutex_lock(&cq->mutex);
    cq->comp_events_completed += count;
    pthread_cond_broadcast(&cq->cond);
    pthread_mutex_unlock(&cq->mutex);
}
