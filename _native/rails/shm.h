/* A rail between two processes: a ring of shared memory each way, and a socket as the doorbell.
 *
 * A large payload does not enter the ring. The writer lends it, by putting its address in the
 * stream, and the reader pulls it from the writer's memory straight to its place: one copy.
 * The peer can write anything into the shared memory, so each side keeps its own counters, and
 * checks what it reads there. */
#ifndef TBR_SHM_H
#define TBR_SHM_H

#include "os/blocks.h"
#include "os/copy_pool.h"
#include "os/os.h"
#include "rail.h"
#include "util/numbers.h"

#define RING_BYTES MIB
#define LOANS 128

typedef _Atomic uint64_t counter;
typedef _Atomic uint8_t flag; /* not bool, since the peer can store any value */

struct loan {
    counter position; /* of the ring, where these bytes belong */
    counter address;  /* 0 once recalled */
    counter nbytes;
    /* If the inode is not 0, the bytes lie in a block that the reader can map. */
    counter inode, fd, offset;
};

/* One of the reader's threads, as it has the kernel copy. */
struct puller {
    _Alignas(64) counter pulls; /* odd during a pull */
    atomic_int thread_id;
    /* The pull's struct iovec. It lies here so that the lender can void a pull that the kernel has
     * not begun, and then need not wait for a process that was stopped. */
    counter source[2];
};

struct controls {
    _Alignas(64) counter written;
    counter lent, blocks_freed;
    _Alignas(64) counter consumed;
    counter returned;
    _Alignas(64) flag reader_sleeps;
    flag writer_waits, reader_pulls, reader_maps;
    struct puller pullers[COPY_POOL_SIZE];
    struct loan loans[LOANS];
};

struct shared {
    _Alignas(4096) struct controls controls;
    _Alignas(4096) uint8_t ring[RING_BYTES];
};
_Static_assert(2 * sizeof(struct shared) == TBR_SHM_BYTES, "the size that the dialler makes");
_Static_assert(sizeof(struct iovec) == sizeof(counter[2]), "64-bit pointers");

struct shm_rail {
    tbr_rail rail;
    struct shared *mapping, *out, *in;
    atomic_bool hung_up;
    uint64_t written, lent, consumed_by_peer;
    _Alignas(64) counter consumed;
    counter returned;
    uint64_t pulled; /* of the current loan */
    uint64_t blocks_freed;
    struct copy_pool pool;
    struct views views;
};

/* shm_loans.c */
bool shm_can_lend(struct shm_rail *shm, const struct piece *piece, struct block *block);
size_t shm_lend(struct shm_rail *shm, const struct piece *piece, const struct block *block);
void shm_recall(tbr_rail *rail, const void *memory, size_t nbytes);
ssize_t shm_read_loan(struct shm_rail *shm, struct loan *loan, const struct space *space,
                      bool *spoiled);

#endif
