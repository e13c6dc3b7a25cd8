/* Regions whose parts lie in different buffers. A stripe within one part is placed like any other.
 * A write that spans several goes through private memory. */
#include "session.h"

static uint64_t end_of(const struct region *part)
{
    return part->origin + part->nbytes;
}

size_t parts_before(const struct region *whole, uint64_t address)
{
    size_t low = 0, high = whole->part_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (end_of(whole->parts[middle]) <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Places a range. The placement's region is the whole, and becomes the part if one holds it all. */
int parts_locate(uint64_t address, uint64_t nbytes, struct placement *placement)
{
    const struct region *whole = placement->region;
    size_t first = parts_before(whole, address), at = first;
    placement->region = NULL;
    for (uint64_t reached = address; reached < address + nbytes;
         reached = end_of(whole->parts[at++]))
        if (at == whole->part_count || whole->parts[at]->origin > reached)
            return TBR_OUT_OF_RANGE;
    const struct region *part = whole->parts[first];
    placement->is_indirect = at - first > 1;
    placement->region = placement->is_indirect ? whole : part;
    placement->target = placement->is_indirect ? NULL : part->memory + (address - part->origin);
    return TBR_OK;
}

/* The next run of a range that parts_locate has accepted. */
static struct space next_run(const struct region *whole, uint64_t address, size_t nbytes)
{
    const struct region *part = whole->parts[parts_before(whole, address)];
    return (struct space){.data = part->memory + (address - part->origin),
                          .nbytes = smaller(nbytes, end_of(part) - address)};
}

bool parts_scatter(const struct region *whole, uint64_t address, const uint8_t *bytes,
                   size_t nbytes)
{
    for (size_t done = 0; done < nbytes;) {
        struct space run = next_run(whole, address + done, nbytes - done);
        if (whole->rights & TBR_BEHIND_GATES
                ? !try_store_in_order(run.data, bytes + done, run.nbytes)
                : !try_copy(run.data, bytes + done, run.nbytes))
            return false;
        done += run.nbytes;
    }
    return true;
}

bool parts_list(const struct region *whole, uint64_t address, size_t nbytes, struct run_list **list)
{
    for (size_t done = 0; done < nbytes;) {
        struct space run = next_run(whole, address + done, nbytes - done);
        if (!run_list_add(list, run.data, run.nbytes))
            return false;
        done += run.nbytes;
    }
    return true;
}
