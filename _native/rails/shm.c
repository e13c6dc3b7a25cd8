/* A rail between two processes: a ring of shared memory each way, and a socket as the doorbell.
 *
 * A large payload does not enter the ring. The writer lends it, by putting its address in the
 * stream, and the reader pulls it from the writer's memory straight to its place: one copy.
 * The peer can write anything into the shared memory, so each side keeps its own counters, and
 * checks what it reads there. */
#include <errno.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "core/numbers.h"
#include "os/os.h"
#include "rail.h"

#define RING_BYTES MIB
#define LOANS 128
/* The reader can start on one chunk while the writer copies the next. */
#define CHUNK (64 * KIB)
#define RECALL_PATIENCE (2 * SECOND)

typedef _Atomic uint64_t counter;
typedef _Atomic uint8_t flag; /* not bool, since the peer can store any value */

struct loan {
    counter position; /* of the ring, where these bytes belong */
    counter address;  /* 0 once recalled */
    counter nbytes;
};

struct controls {
    _Alignas(64) counter written;
    counter lent;
    _Alignas(64) counter consumed;
    counter returned;
    _Alignas(64) flag reader_dozes;
    flag writer_waits, reader_pulls;
    _Alignas(64) counter pulls; /* odd during a pull */
    atomic_int puller;
    /* The pull's struct iovec. It lies here so that the lender can void a pull that the kernel has
     * not begun, and then need not wait for a process that was stopped. */
    counter source[2];
    _Alignas(64) struct loan loans[LOANS];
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
    int peer_pid;
    atomic_bool hung_up;
    uint64_t written, lent, consumed_by_peer;
    _Alignas(64) counter consumed;
    counter returned;
    uint64_t pulled; /* of the current loan */
};

static struct shm_rail *shm_of(tbr_rail *rail)
{
    return (struct shm_rail *)(void *)rail;
}

static void ring_if(struct shm_rail *shm, flag *wanted)
{
    if (atomic_load(wanted) && atomic_exchange(wanted, false))
        send(shm->rail.fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

/* ---- Writing ---- */

static size_t lend(struct shm_rail *shm, const struct piece *piece)
{
    struct controls *controls = &shm->out->controls;
    if (shm->lent - atomic_load(&controls->returned) >= LOANS)
        return 0;
    struct loan *loan = &controls->loans[shm->lent++ % LOANS];
    atomic_store_explicit(&loan->position, shm->written, memory_order_relaxed);
    atomic_store_explicit(&loan->address, (uintptr_t)piece->data, memory_order_relaxed);
    atomic_store_explicit(&loan->nbytes, piece->nbytes, memory_order_relaxed);
    atomic_store(&controls->lent, shm->lent);
    return piece->nbytes;
}

static size_t copy_in(struct shm_rail *shm, const uint8_t *data, size_t nbytes)
{
    struct controls *controls = &shm->out->controls;
    if (shm->written - shm->consumed_by_peer > RING_BYTES - CHUNK)
        shm->consumed_by_peer = atomic_load(&controls->consumed);
    uint64_t used = smaller(shm->written - shm->consumed_by_peer, RING_BYTES);
    size_t start = shm->written % RING_BYTES;
    nbytes = smaller(smaller(nbytes, CHUNK), smaller(RING_BYTES - used, RING_BYTES - start));
    memcpy(shm->out->ring + start, data, nbytes);
    shm->written += nbytes;
    atomic_store(&controls->written, shm->written);
    return nbytes;
}

static ssize_t shm_write(tbr_rail *rail, const struct piece *pieces, unsigned count)
{
    struct shm_rail *shm = shm_of(rail);
    struct controls *controls = &shm->out->controls;
    size_t total = 0, done = 0;
    bool asked_for_room = false;
    while (count) {
        size_t taken = pieces->extent.owner && !done && atomic_load(&controls->reader_pulls)
                           ? lend(shm, pieces)
                           : copy_in(shm, pieces->data + done, pieces->nbytes - done);
        if (!taken && asked_for_room)
            break;
        asked_for_room = !taken;
        if (asked_for_room)
            atomic_store(&controls->writer_waits, true);
        if (taken == CHUNK)
            ring_if(shm, &controls->reader_dozes);
        total += taken;
        done += taken;
        if (done == pieces->nbytes) {
            pieces++;
            count--;
            done = 0;
        }
    }
    ring_if(shm, &controls->reader_dozes);
    return (ssize_t)total;
}

static void await_pull(struct shm_rail *shm)
{
    struct controls *controls = &shm->out->controls;
    uint64_t pulls = atomic_load(&controls->pulls), began = os_now();
    if (pulls % 2 == 0)
        return;
    atomic_store(&controls->source[1], 0);
    while (atomic_load(&controls->pulls) == pulls && os_now() - began < RECALL_PATIENCE &&
           os_thread_may_be_copying(shm->peer_pid, atomic_load(&controls->puller)))
        sched_yield();
}

static void shm_recall(tbr_rail *rail, const void *memory, size_t nbytes)
{
    struct shm_rail *shm = shm_of(rail);
    struct controls *controls = &shm->out->controls;
    uint64_t outstanding = smaller(shm->lent - atomic_load(&controls->returned), LOANS);
    bool recalled = false;
    for (uint64_t at = shm->lent - outstanding; at != shm->lent; at++) {
        counter *address = &controls->loans[at % LOANS].address;
        if (atomic_load(address) - (uintptr_t)memory < nbytes)
            recalled |= atomic_exchange(address, 0) != 0;
    }
    if (recalled)
        await_pull(shm);
}

/* ---- Reading ---- */

/* Returns how many bytes came. None do if the loan was recalled or the kernel refuses. */
static size_t pull(struct shm_rail *shm, struct loan *loan, uint8_t *target, size_t nbytes)
{
    struct controls *controls = &shm->in->controls;
    ssize_t count = 0;
    /* A recall of another loan may void this pull too. */
    for (int attempt = 0; attempt < 4 && !count; attempt++) {
        atomic_store(&controls->puller, os_thread_id());
        atomic_store(&controls->source[0], atomic_load(&loan->address) + shm->pulled);
        atomic_store(&controls->source[1], nbytes);
        atomic_fetch_add(&controls->pulls, 1);
        if (atomic_load(&loan->address))
            count = os_read_process(shm->peer_pid, target, nbytes, (void *)controls->source);
        atomic_fetch_add(&controls->pulls, 1);
    }
    if (count == -EPERM || count == -ENOSYS)
        atomic_store(&controls->reader_pulls, false);
    return count > 0 ? (size_t)count : 0;
}

static ssize_t read_loan(struct shm_rail *shm, struct loan *loan, const struct space *space,
                         bool *spoiled)
{
    uint64_t length = atomic_load(&loan->nbytes);
    if (length <= shm->pulled || length > TBR_MAX_STRIPE)
        return -EPROTO;
    size_t nbytes = smaller(length - shm->pulled, space->nbytes);
    if (space->data && pull(shm, loan, space->data, nbytes) != nbytes)
        *spoiled = true;
    shm->pulled += nbytes;
    if (shm->pulled == length) {
        shm->pulled = 0;
        atomic_store(&shm->in->controls.returned, ++shm->returned);
    }
    return (ssize_t)nbytes;
}

static ssize_t read_ring(struct shm_rail *shm, uint64_t available, const struct space *spaces,
                         unsigned count)
{
    uint64_t consumed = atomic_load_explicit(&shm->consumed, memory_order_relaxed), total = 0;
    if (available > RING_BYTES)
        return -EPROTO;
    available = smaller(available, 4 * CHUNK);
    for (; count && total < available; spaces++, count--) {
        size_t start = (consumed + total) % RING_BYTES;
        size_t nbytes = smaller(spaces->nbytes, available - total);
        size_t before_wrap = smaller(nbytes, RING_BYTES - start);
        if (spaces->data) {
            memcpy(spaces->data, shm->in->ring + start, before_wrap);
            memcpy(spaces->data + before_wrap, shm->in->ring, nbytes - before_wrap);
        }
        total += nbytes;
    }
    atomic_store_explicit(&shm->consumed, consumed + total, memory_order_relaxed);
    atomic_store(&shm->in->controls.consumed, consumed + total);
    return (ssize_t)total;
}

/* A call never runs from the ring into a loan, which would then land in the wrong space. */
static ssize_t shm_read(tbr_rail *rail, const struct space *spaces, unsigned count, bool *spoiled)
{
    struct shm_rail *shm = shm_of(rail);
    struct controls *controls = &shm->in->controls;
    bool hung_up = atomic_load(&shm->hung_up);
    uint64_t available = atomic_load(&controls->written) - shm->consumed;
    struct loan *loan = NULL;
    if (atomic_load(&controls->lent) != shm->returned) {
        loan = &controls->loans[shm->returned % LOANS];
        available = atomic_load(&loan->position) - shm->consumed;
    }
    if (!available && !loan)
        return hung_up ? -ECONNRESET : 0;
    ssize_t outcome = available ? read_ring(shm, available, spaces, count)
                                : read_loan(shm, loan, spaces, spoiled);
    ring_if(shm, &controls->writer_waits);
    return outcome;
}

static bool shm_is_readable(tbr_rail *rail)
{
    struct shm_rail *shm = shm_of(rail);
    return atomic_load(&shm->in->controls.written) != shm->consumed ||
           atomic_load(&shm->in->controls.lent) != shm->returned || atomic_load(&shm->hung_up);
}

/* ---- The doorbell, opening and closing ---- */

static void shm_doze(tbr_rail *rail, bool dozing)
{
    atomic_store(&shm_of(rail)->in->controls.reader_dozes, dozing);
}

static void shm_answer(tbr_rail *rail)
{
    char rings[256];
    ssize_t count = recv(rail->fd, rings, sizeof rings, MSG_DONTWAIT);
    if (!count || (count < 0 && errno != EAGAIN && errno != EINTR))
        atomic_store(&shm_of(rail)->hung_up, true);
}

static void shm_close(tbr_rail *rail)
{
    struct shm_rail *shm = shm_of(rail);
    if (shm->mapping) {
        shm_recall(rail, NULL, SIZE_MAX);
        munmap(shm->mapping, TBR_SHM_BYTES);
    }
    os_close(rail->fd);
    free(shm);
}

static const struct rail_kind shm_kind = {
    .write = shm_write,
    .read = shm_read,
    .is_readable = shm_is_readable,
    .close = shm_close,
    .recall = shm_recall,
    .doze = shm_doze,
    .answer = shm_answer,
};

/* The kernel checks our right before it looks at the address. */
bool tbr_shm_can_pull(int peer_pid)
{
    uint8_t byte;
    return os_read_process(peer_pid, &byte, 1, &(struct iovec){NULL, 1}) == -EFAULT;
}

tbr_rail *tbr_shm_rail(int socket_fd, int memory_fd, bool dialler, int peer_pid)
{
    struct shm_rail *shm = aligned_alloc(_Alignof(struct shm_rail), sizeof *shm);
    if (!shm)
        return NULL;
    *shm = (struct shm_rail){.rail = {.kind = &shm_kind, .fd = os_duplicate(socket_fd)},
                             .peer_pid = peer_pid};
    if (shm->rail.fd < 0 || !(shm->mapping = os_map_sealed(memory_fd, TBR_SHM_BYTES))) {
        shm_close(&shm->rail);
        return NULL;
    }
    shm->out = &shm->mapping[dialler];
    shm->in = &shm->mapping[!dialler];
    atomic_store(&shm->in->controls.reader_pulls, tbr_shm_can_pull(peer_pid));
    return &shm->rail;
}
