/* The peer's stripes that hold several scattered rows. A frame with their offsets comes just before
 * each, on the same rail. */
#include <stdlib.h>
#include <string.h>

#include "session.h"

/* Of the offsets that a link keeps for reads that it has not yet answered. */
#define MOST_QUEUED_OFFSETS (512 * MOST_ROWS)

static struct rows *rows_new(const void *offsets, size_t count, uint64_t row_bytes)
{
    struct rows *rows = malloc(sizeof *rows + count * sizeof *rows->offsets);
    if (rows) {
        *rows = (struct rows){.count = count, .row_bytes = row_bytes};
        memcpy(rows->offsets, offsets, count * sizeof *rows->offsets);
    }
    return rows;
}

void rows_take(struct link *link, const struct frame *frame, const uint8_t *payload)
{
    size_t count = frame->length / sizeof(uint64_t);
    free(link->rx.rows);
    link->rx.rows = NULL;
    link->rx.rows_sequence = frame->sequence;
    if (count - 1 >= MOST_ROWS || frame->size - 1 >= TBR_MAX_STRIPE)
        session_fail(link->session, TBR_PEER_FAULTY);
    else if (!(link->rx.rows = rows_new(payload, count, frame->size)))
        session_fail(link->session, TBR_NO_MEMORY);
}

/* The rows that were announced for this stripe, or NULL if their frame was lost. */
static struct rows *rows_of(const struct link *link, const struct frame *frame)
{
    return link->rx.rows_sequence == frame->sequence ? link->rx.rows : NULL;
}

/* Whether rows can be stored there with no check of each. */
static bool is_plain(const struct region *region)
{
    return region && !(region->rights & TBR_IN_PARTS);
}

/* Checks the rows' whole range. If it lies in one part of a region, they belong to that part. */
static int locate_all(struct session *session, const struct frame *frame, unsigned right,
                      struct placement *placement)
{
    int status =
        region_locate(session, frame->key, frame->offset, 0, frame->size, right, placement);
    const struct region *whole = placement->region;
    size_t at = status ? 0 : parts_before(whole, frame->offset);
    if (!status && at < whole->part_count && !placement->is_watched) {
        const struct region *part = whole->parts[at];
        if (part->origin <= frame->offset &&
            frame->size <= part->nbytes - (frame->offset - part->origin))
            placement->region = part;
    }
    return status;
}

bool rows_go_direct(struct link *link, const struct frame *frame)
{
    struct placement placement = {0};
    locate_all(link->session, frame, TBR_MAY_WRITE, &placement);
    const struct rows *rows = rows_of(link, frame);
    return rows && link_scatters(link, rows->row_bytes) && is_plain(placement.region);
}

static bool lie_within(const struct rows *rows, uint64_t low, uint64_t nbytes)
{
    bool fits = rows->row_bytes <= nbytes;
    for (size_t at = 0; at < rows->count; at++)
        fits &= rows->offsets[at] - low <= nbytes - rows->row_bytes;
    return fits;
}

/* Places the rows of a write or an accumulate, whose header spans all rows of its operation. */
int rows_place(struct link *link, const struct frame *frame, struct placement *placement)
{
    struct session *session = link->session;
    struct rows *rows = rows_of(link, frame);
    if (!rows)
        return RETRY_BUSY;
    if (rows->count * rows->row_bytes != frame->length ||
        !lie_within(rows, frame->offset, frame->size))
        return target_reject(session);
    int status = locate_all(session, frame,
                            frame->type == FRAME_WRITE ? TBR_MAY_WRITE : TBR_MAY_MODIFY, placement);
    if (status)
        return status;
    placement->rows = rows;
    placement->is_indirect = !is_plain(placement->region);
    rows->base = (uintptr_t)placement->region->memory - placement->region->origin;
    return TBR_OK;
}

/* Takes the offsets of a read away from the link's input, for its answer. */
int rows_keep(struct link *link, const struct frame *frame, struct rows **kept)
{
    struct rows *rows = rows_of(link, frame);
    if (!rows || link->queued_offsets + rows->count > MOST_QUEUED_OFFSETS)
        return RETRY_BUSY;
    if (rows->count * rows->row_bytes != frame->size)
        return target_reject(link->session);
    link->queued_offsets += rows->count;
    link->rx.rows = NULL;
    *kept = rows;
    return TBR_OK;
}

void rows_free_kept(struct link *link, struct rows *rows)
{
    link->queued_offsets -= rows ? rows->count : 0;
    free(rows);
}
