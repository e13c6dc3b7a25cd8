/* Protection domains and memory regions. */
#include "device.h"

enum {
    CHANGING = TBR_ACCESS_REMOTE_WRITE | TBR_ACCESS_REMOTE_ATOMIC,
    ALL_ACCESS = TBR_ACCESS_LOCAL_WRITE | TBR_ACCESS_REMOTE_READ | CHANGING
};

bool tbr_memory_is_usable(void *memory, uint64_t nbytes, bool for_writing)
{
    return os_memory_is_usable(memory, nbytes, for_writing);
}

tbr_pd *tbr_pd_new(tbr_device *device)
{
    tbr_pd *pd = calloc(1, sizeof *pd);
    if (!pd)
        return refuse_new(ENOMEM, "out of memory");
    device_lock(device);
    pd->device = device;
    pd->number = ++device->last_domain;
    list_append(&device->pds, &pd->node);
    device_unlock(device);
    return pd;
}

int tbr_pd_free(tbr_pd *pd)
{
    device_lock(pd->device);
    bool is_used = pd->users;
    if (!is_used)
        list_remove(&pd->node);
    device_unlock(pd->device);
    if (is_used)
        return refuse(
            EBUSY, "a region, queue or address handle still uses the domain; destroy that first");
    free(pd);
    return 0;
}

unsigned rights_of(unsigned access)
{
    return (access & TBR_ACCESS_REMOTE_READ ? TBR_MAY_READ : 0u) |
           (access & TBR_ACCESS_REMOTE_WRITE ? TBR_MAY_WRITE : 0u) |
           (access & TBR_ACCESS_REMOTE_ATOMIC ? TBR_MAY_MODIFY : 0u);
}

/* A secret permutation of a counter, so that keys neither repeat nor follow from each other. */
static uint32_t next_key(tbr_device *device)
{
    uint32_t key;
    do {
        key = ++device->last_key;
        for (size_t round = 0; round < sizeof device->secret / sizeof *device->secret; round++)
            key =
                key << 16 | (key >> 16 ^ (uint16_t)scramble((uint16_t)key ^ device->secret[round]));
    } while (!key || table_find(&device->regions, key));
    return key;
}

static int enter(tbr_device *device, struct mr *mr, bool in_parts)
{
    if (device->is_closed)
        return refuse(EBADF, "the device is closed");
    mr->key = next_key(device);
    unsigned rights = rights_of(mr->access) | TBR_BEHIND_GATES | (in_parts ? TBR_IN_PARTS : 0u) |
                      (mr->is_uncached ? TBR_IS_UNCACHED : 0u);
    if (!table_insert(&device->regions, mr->key, mr) ||
        tbr_register(device->engine, engines_key(mr->pd, mr->key), mr->memory, mr->nbytes, mr->iova,
                     rights, NULL)) {
        table_remove(&device->regions, mr->key);
        return refuse(ENOMEM, "out of memory");
    }
    mr->pd->users++;
    device->uncached_regions += mr->is_uncached;
    device->exposed_regions += rights_of(mr->access) != 0;
    return 0;
}

int tbr_mr_new(tbr_pd *pd, void *memory, uint64_t nbytes, uint64_t iova, unsigned access,
               bool in_parts, uint32_t *key)
{
    if (access & ~(unsigned)ALL_ACCESS)
        return refuse(EOPNOTSUPP, "only the flags for local write, and for remote write, read and "
                                  "atomics are supported");
    if ((access & CHANGING) && !(access & TBR_ACCESS_LOCAL_WRITE))
        return refuse(EINVAL, "remote writes and atomics need IBV_ACCESS_LOCAL_WRITE too");
    if (nbytes > UINT64_MAX - iova)
        return refuse(EINVAL, "the region's addresses do not fit into 64 bits");
    struct mr *mr = malloc(sizeof *mr);
    if (!mr)
        return refuse(ENOMEM, "out of memory");
    *mr = (struct mr){pd,
                      in_parts ? NULL : memory,
                      nbytes,
                      iova,
                      0,
                      access,
                      !in_parts && nbytes && os_memory_is_drivers(memory)};
    device_lock(pd->device);
    int error = enter(pd->device, mr, in_parts);
    *key = mr->key;
    device_unlock(pd->device);
    if (error)
        free(mr);
    return error;
}

int tbr_mr_map(tbr_pd *pd, uint32_t key, uint64_t offset, uint64_t nbytes, void *memory)
{
    device_lock(pd->device);
    int status = pd->device->is_closed
                     ? TBR_CLOSED
                     : tbr_map(pd->device->engine, engines_key(pd, key), offset, nbytes, memory);
    device_unlock(pd->device);
    return status == TBR_CLOSED    ? refuse(EBADF, "the device is closed")
           : status == TBR_INVALID ? refuse(EINVAL, "the part does not lie within the region")
           : status                ? refuse(ENOMEM, "out of memory")
                                   : 0;
}

void tbr_mr_free(tbr_pd *pd, uint32_t key)
{
    tbr_device *device = pd->device;
    device_lock(device);
    /* What has completed no longer counts as using it. */
    device_hand_back(device, false);
    struct mr *mr = table_remove(&device->regions, key);
    device->recent_mr = NULL;
    pd->users -= mr != NULL;
    device->exposed_regions -= mr && rights_of(mr->access);
    device->uncached_regions -= mr && mr->is_uncached;
    free(mr);
    FOR_EACH (tbr_qp, qp, &device->qps, node)
        if ((qp->pd == pd && requester_lose_key(qp, key)) ||
            (qp->receives->pd == pd && responder_lose_key(qp, key)))
            qp_fail(qp, TBR_WC_SUCCESS);
    if (!device->is_closed)
        tbr_unregister(device->engine, engines_key(pd, key));
    device_unlock(device);
}

uint8_t *memory_of(const tbr_pd *pd, const struct tbr_sge *sge, bool for_writing)
{
    tbr_device *device = pd->device;
    const struct mr *mr = device->recent_mr;
    if (!mr || mr->key != sge->lkey)
        mr = device->recent_mr = table_find(&device->regions, sge->lkey);
    if (!mr || !mr->memory || mr->pd != pd ||
        (for_writing && !(mr->access & TBR_ACCESS_LOCAL_WRITE)))
        return NULL;
    uint64_t start = sge->addr - mr->iova;
    bool fits = sge->addr >= mr->iova && start <= mr->nbytes && sge->length <= mr->nbytes - start;
    return fits ? mr->memory + start : NULL;
}

uint64_t length_of(const struct tbr_sge *sges, uint32_t count)
{
    uint64_t nbytes = 0;
    while (count)
        nbytes += sges[--count].length;
    return nbytes;
}

bool list_is_usable(const tbr_pd *pd, const struct tbr_sge *sges, uint32_t count, bool for_writing)
{
    for (uint32_t at = 0; at < count; at++)
        if (sges[at].length && !memory_of(pd, &sges[at], for_writing))
            return false;
    return true;
}

bool list_is_uncached(const tbr_pd *pd, const struct tbr_sge *sges, uint32_t count)
{
    for (uint32_t at = 0; pd->device->uncached_regions && at < count; at++) {
        const struct mr *mr = table_find(&pd->device->regions, sges[at].lkey);
        if (mr && mr->is_uncached)
            return true;
    }
    return false;
}

uint32_t list_cut(const struct tbr_sge *sges, uint64_t nbytes, struct tbr_sge *cut)
{
    uint32_t count = 0;
    for (; nbytes; sges++) {
        cut[count] = *sges;
        cut[count].length = (uint32_t)smaller(sges->length, nbytes);
        nbytes -= cut[count].length;
        count += cut[count].length != 0;
    }
    return count;
}

bool list_store(const tbr_pd *pd, const struct tbr_sge *sges, uint64_t skipped,
                const uint8_t *bytes, size_t nbytes)
{
    for (; nbytes; sges++) {
        size_t lead = smaller(skipped, sges->length), length = smaller(sges->length - lead, nbytes);
        if (length && !try_store_in_order(memory_of(pd, sges, true) + lead, bytes, length))
            return false;
        skipped -= lead;
        bytes += length;
        nbytes -= length;
    }
    return true;
}
