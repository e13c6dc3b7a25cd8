/* The memory that the core and the rails hand each other: pieces to write, spaces to read into. */
#ifndef TBR_PIECE_H
#define TBR_PIECE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/uio.h>

#include "aiotbrdma.h"

#define MAX_PIECES 33
/* The most that one system call takes. */
#define MAX_RUNS 1024
#define ROWS_AHEAD 8

/* The whole of the user's memory that a run is part of. It stays until it is recalled, or until its
 * owner ends. So a rail may register it, and may pass an address in place of the bytes. */
struct extent {
    const void *owner; /* an operation or a region; NULL for the core's own memory */
    const void *start;
    size_t nbytes;
};

struct rows {
    size_t count, row_bytes;
    uintptr_t base; /* the address of offset 0 */
    uint64_t offsets[];
};

/* Some of an operation's runs. The first begins at `start`. */
struct runs {
    const struct tbr_run *first;
    uint64_t start;
    size_t count;
};

struct piece {
    const uint8_t *data;
    size_t nbytes;
    struct extent extent;
    /* Only for a rail that scatters: in place of `data`, these runs from byte `skipped` on. */
    const struct runs *runs;
    size_t skipped;
};

struct space {
    uint8_t *data; /* NULL to discard */
    size_t nbytes;
    struct extent extent;
    /* Only for a rail that scatters: the space is these rows or runs, from byte `skipped` on. */
    const struct rows *rows;
    const struct runs *runs;
    size_t skipped;
};

/* Prefetches a row. A copy would otherwise wait for memory at the start of each. */
static inline void row_prefetch(const void *row, size_t nbytes)
{
    for (size_t at = 0; at < nbytes && at < 512; at += 64)
        __builtin_prefetch((const uint8_t *)row + at, 1, 2);
}

/* The number of the run that holds this byte. */
static inline size_t runs_find(const struct runs *runs, uint64_t position)
{
    size_t low = 0, high = runs->count - 1;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (runs->first[middle].end <= position)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* The runs that hold these bytes, of which there is at least one. */
static inline struct runs runs_around(const struct runs *runs, uint64_t position, size_t nbytes)
{
    size_t low = runs_find(runs, position), high = runs_find(runs, position + nbytes - 1);
    return (struct runs){runs->first + low, low ? runs->first[low - 1].end : runs->start,
                         high - low + 1};
}

static inline struct iovec runs_at(const struct runs *runs, uint64_t position, size_t nbytes)
{
    size_t low = runs_find(runs, position);
    const struct tbr_run *run = &runs->first[low];
    uint64_t within = position - (low ? run[-1].end : runs->start), left = run->end - position;
    return (struct iovec){(uint8_t *)run->memory + within, left < nbytes ? left : nbytes};
}

/* The bytes from `start` on that lie together, and at most `nbytes`. */
static inline struct iovec space_run(const struct space *space, size_t start, size_t nbytes)
{
    const struct rows *rows = space->rows;
    if (space->runs)
        return runs_at(space->runs, space->skipped + start, nbytes);
    if (!rows)
        return (struct iovec){space->data + start, nbytes};
    start += space->skipped;
    size_t within = start % rows->row_bytes, left = rows->row_bytes - within;
    return (struct iovec){(void *)(rows->base + rows->offsets[start / rows->row_bytes] + within),
                          left < nbytes ? left : nbytes};
}

static inline void space_store(const struct space *space, size_t start, const uint8_t *bytes,
                               size_t nbytes)
{
    size_t ahead = space->rows ? ROWS_AHEAD * space->rows->row_bytes : SIZE_MAX;
    for (size_t done = 0; done < nbytes;) {
        if (ahead < nbytes - done) {
            struct iovec later = space_run(space, start + done + ahead, nbytes);
            row_prefetch(later.iov_base, later.iov_len);
        }
        struct iovec run = space_run(space, start + done, nbytes - done);
        memcpy(run.iov_base, bytes + done, run.iov_len);
        done += run.iov_len;
    }
}

/* The piece as a space, for reading only. */
static inline struct space space_of_piece(const struct piece *piece)
{
    return (struct space){.data = (uint8_t *)piece->data,
                          .nbytes = piece->nbytes,
                          .runs = piece->runs,
                          .skipped = piece->skipped};
}

static inline void piece_skip(struct piece *piece, size_t nbytes)
{
    if (piece->runs)
        piece->skipped += nbytes;
    else
        piece->data += nbytes;
    piece->nbytes -= nbytes;
}

static inline void piece_load(const struct piece *piece, uint8_t *bytes, size_t nbytes)
{
    struct space space = space_of_piece(piece);
    for (size_t done = 0; done < nbytes;) {
        struct iovec run = space_run(&space, done, nbytes - done);
        memcpy(bytes + done, run.iov_base, run.iov_len);
        done += run.iov_len;
    }
}

/* Lists the runs of a range, and returns their count. `nbytes` shrinks to what `room` holds. */
static inline size_t space_runs(const struct space *space, size_t start, size_t *nbytes,
                                struct iovec *runs, size_t room)
{
    size_t count = 0, done = 0;
    for (; count < room && done < *nbytes; done += runs[count++].iov_len) {
        runs[count] = space_run(space, start + done, *nbytes - done);
        if (space->rows)
            row_prefetch(runs[count].iov_base, runs[count].iov_len);
    }
    *nbytes = done;
    return count;
}

#endif
