/* Completion queues. */
#include "device.h"

/* A caller that has just got a completion polls its other queues before it acts on that. */
#define ACTING (2 * MICROSECOND)

const char *tbr_wc_meaning(unsigned status)
{
    static const char *const meanings[] = {
        [TBR_WC_SUCCESS] = "success",
        [TBR_WC_LOC_LEN_ERR] = "the message does not fit its buffers; a datagram holds up to 4096 "
                               "bytes, and its receive needs 40 more",
        [TBR_WC_LOC_PROT_ERR] = "a local address, lkey or right is wrong",
        [TBR_WC_WR_FLUSH_ERR] = "flushed, since the queue pair is in ERR",
        [TBR_WC_REM_INV_REQ_ERR] =
            "the peer's queue pair forbids this, or its receive is too small",
        [TBR_WC_REM_ACCESS_ERR] = "the remote address, rkey or right is wrong",
        [TBR_WC_REM_OP_ERR] = "the peer's receive has a wrong address, lkey or right",
        [TBR_WC_RETRY_EXC_ERR] = "the peer's queue pair is unreachable, not ready or gone",
        [TBR_WC_RNR_RETRY_EXC_ERR] = "the peer posted no receive in time",
        [TBR_WC_GENERAL_ERR] = "out of memory",
    };
    return status < sizeof meanings / sizeof *meanings && meanings[status] ? meanings[status]
                                                                           : "unknown";
}

static struct tbr_wc *new_entries(int count)
{
    if (count < 1 || count > TBR_MAX_CQE)
        return refuse_new(EINVAL, "a completion queue has 1 to 4194304 entries");
    struct tbr_wc *entries = malloc((size_t)count * sizeof *entries);
    return entries ? entries : refuse_new(ENOMEM, "out of memory");
}

tbr_cq *tbr_cq_new(tbr_device *device, int entries, tbr_events *alarms, uint64_t tag)
{
    tbr_cq *cq = calloc(1, sizeof *cq);
    if (!cq)
        return refuse_new(ENOMEM, "out of memory");
    if (!(cq->entries = new_entries(entries))) {
        free(cq);
        return NULL;
    }
    cq->device = device;
    cq->capacity = (uint32_t)entries;
    cq->tag = tag;
    device_lock(device);
    events_join(cq->alarms = alarms);
    list_append(&device->cqs, &cq->node);
    device_unlock(device);
    return cq;
}

void tbr_cq_set_channel(tbr_cq *cq, tbr_events *channel)
{
    device_lock(cq->device);
    events_join(cq->channel = channel);
    device_unlock(cq->device);
}

int cq_take(tbr_cq *cq, uint32_t wanted, struct tbr_wc *completions)
{
    uint32_t ready = cq->count, count = (uint32_t)smaller(wanted, ready);
    for (uint32_t at = 0; at < count; at++) {
        completions[at] = cq->entries[cq->first];
        cq->first = cq->first + 1 < cq->capacity ? cq->first + 1 : 0;
    }
    atomic_store_explicit(&cq->count, ready - count, memory_order_relaxed);
    return (int)count;
}

int tbr_cq_resize(tbr_cq *cq, int entries)
{
    struct tbr_wc *spare = new_entries(entries);
    if (!spare)
        return errno;
    device_lock(cq->device);
    bool fits = cq->count <= (uint32_t)entries;
    if (fits) {
        struct tbr_wc *old = cq->entries;
        cq->count = (unsigned)cq_take(cq, cq->count, spare);
        cq->entries = spare;
        cq->capacity = (uint32_t)entries;
        cq->first = 0;
        spare = old;
    }
    device_unlock(cq->device);
    free(spare);
    return fits ? 0 : refuse(EINVAL, "the queue holds more completions than that; poll them first");
}

int tbr_cq_free(tbr_cq *cq)
{
    device_lock(cq->device);
    bool is_used = cq->users;
    if (!is_used) {
        list_remove(&cq->node);
        events_leave(cq->channel, cq->tag);
        events_leave(cq->alarms, cq->tag);
    }
    device_unlock(cq->device);
    if (is_used)
        return refuse(EBUSY, "a queue pair still uses the completion queue; destroy that first");
    free(cq->entries);
    free(cq);
    return 0;
}

void cq_add(tbr_cq *cq, tbr_qp *qp, struct tbr_wc completion, bool is_solicited)
{
    assert(cq->count <= cq->capacity && cq->first < cq->capacity);
    uint32_t count = cq->count;
    if (count == cq->capacity && !cq->has_overflowed) {
        cq->has_overflowed = true;
        events_raise(cq->alarms, TBR_EVENT_CQ_ERR, cq->tag);
    }
    if (cq->has_overflowed) {
        qp->is_doomed = true;
        qp_schedule(qp);
    } else {
        uint32_t at = cq->first + count;
        completion.qp_num = qp->number;
        cq->entries[at < cq->capacity ? at : at - cq->capacity] = completion;
        atomic_store_explicit(&cq->count, count + 1, memory_order_relaxed);
    }
    if (cq->arming == FOR_ANY || (cq->arming && (is_solicited || completion.status))) {
        cq->arming = UNARMED;
        events_raise(cq->channel, TBR_EVENT_COMPLETION, cq->tag);
    }
}

int tbr_cq_poll(tbr_cq *cq, int count, struct tbr_wc *completions)
{
    tbr_device *device = cq->device;
    if (count < 0)
        return -refuse(EINVAL, "the number of completions cannot be negative");
    uint64_t found_at = atomic_load_explicit(&device->found_at, memory_order_relaxed);
    if (!cq->count && os_now() < found_at + ACTING)
        return 0;
    if (!cq->count && device->contenders) {
        spin_pause(found_at);
        return 0;
    }
    device_lock(device);
    if (!cq->count)
        device_attend(device, !cq->arming);
    int taken = cq_take(cq, (uint32_t)count, completions);
    if (taken)
        atomic_store_explicit(&device->found_at, os_now(), memory_order_relaxed);
    bool is_broken = cq->has_overflowed && !taken && !cq->count;
    /* With nothing to poll for, the caller may now watch its memory. */
    if (taken && !device->sends_pending && !device->receives_pending)
        device_hand_back(device, false);
    device_unlock(device);
    if (is_broken)
        return -refuse(EOVERFLOW, "the completion queue has overflowed; make it as large as the "
                                  "queues that complete into it");
    /* A caller that finds nothing is in a loop, and must not keep the core from others. */
    if (!taken)
        spin_pause(found_at);
    return taken;
}

void tbr_cq_arm(tbr_cq *cq, bool solicited_only)
{
    device_lock(cq->device);
    if (!solicited_only || cq->arming != FOR_ANY)
        cq->arming = solicited_only ? FOR_SOLICITED : FOR_ANY;
    device_hand_back(cq->device, true);
    device_unlock(cq->device);
}
