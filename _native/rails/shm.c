/* The ring and the doorbell of a shm rail. */
#include "shm.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

/* The reader can start on one chunk while the writer copies the next. */
#define CHUNK (64 * KIB)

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

/* Returns -EFAULT if the piece could not be loaded. */
static ssize_t copy_in(struct shm_rail *shm, const struct piece *piece, size_t done)
{
    size_t nbytes = piece->nbytes - done;
    struct controls *controls = &shm->out->controls;
    if (shm->written - shm->consumed_by_peer > RING_BYTES - CHUNK)
        shm->consumed_by_peer = atomic_load(&controls->consumed);
    uint64_t used = smaller(shm->written - shm->consumed_by_peer, RING_BYTES);
    size_t start = shm->written % RING_BYTES;
    nbytes = smaller(smaller(nbytes, CHUNK), smaller(RING_BYTES - used, RING_BYTES - start));
    struct piece rest = *piece;
    piece_skip(&rest, done);
    if (!try_piece_load(&rest, shm->out->ring + start, nbytes))
        return -EFAULT;
    shm->written += nbytes;
    atomic_store(&controls->written, shm->written);
    return (ssize_t)nbytes;
}

static ssize_t shm_write(tbr_rail *rail, const struct piece *pieces, unsigned count)
{
    struct shm_rail *shm = shm_of(rail);
    struct controls *controls = &shm->out->controls;
    size_t total = 0, done = 0;
    bool asked_for_room = false;
    atomic_store_explicit(&controls->blocks_freed, blocks_freed(), memory_order_relaxed);
    while (count) {
        struct block block;
        ssize_t outcome = !done && shm_can_lend(shm, pieces, &block)
                              ? (ssize_t)shm_lend(shm, pieces, &block)
                              : copy_in(shm, pieces, done);
        if (outcome < 0)
            return outcome;
        size_t taken = (size_t)outcome;
        if (!taken && asked_for_room)
            break;
        asked_for_room = !taken;
        if (asked_for_room)
            atomic_store(&controls->writer_waits, true);
        if (taken == CHUNK)
            ring_if(shm, &controls->reader_sleeps);
        total += taken;
        done += taken;
        if (done == pieces->nbytes) {
            pieces++;
            count--;
            done = 0;
        }
    }
    ring_if(shm, &controls->reader_sleeps);
    return (ssize_t)total;
}

/* ---- Reading ---- */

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
        if (spaces->data &&
            !(try_space_store(spaces, 0, shm->in->ring + start, before_wrap) &&
              (nbytes == before_wrap ||
               try_space_store(spaces, before_wrap, shm->in->ring, nbytes - before_wrap))))
            return -EFAULT;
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
    if (atomic_load(&controls->blocks_freed) != shm->blocks_freed) {
        shm->blocks_freed = atomic_load(&controls->blocks_freed);
        views_drop_freed(&shm->views, shm->rail.peer_pid);
    }
    if (atomic_load(&controls->lent) != shm->returned) {
        loan = &controls->loans[shm->returned % LOANS];
        available = atomic_load(&loan->position) - shm->consumed;
    }
    if (!available && !loan)
        return hung_up ? -ECONNRESET : 0;
    ssize_t outcome = available ? read_ring(shm, available, spaces, count)
                                : shm_read_loan(shm, loan, spaces, spoiled);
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

static void shm_set_sleeping(tbr_rail *rail, bool is_sleeping)
{
    atomic_store(&shm_of(rail)->in->controls.reader_sleeps, is_sleeping);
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
    copy_pool_destroy(&shm->pool);
    views_drop_all(&shm->views);
    os_close(rail->fd);
    free(shm);
}

static const struct rail_kind shm_kind = {
    .write = shm_write,
    .read = shm_read,
    .is_readable = shm_is_readable,
    .close = shm_close,
    .recall = shm_recall,
    .set_sleeping = shm_set_sleeping,
    .answer = shm_answer,
    .least_row_bytes = 1,
};

/* The kernel checks our right before it looks at the address. */
bool tbr_shm_can_pull(int peer_pid)
{
    uint8_t byte;
    return os_read_process(peer_pid, &(struct iovec){&byte, 1}, 1, &(struct iovec){NULL, 1}) ==
           -EFAULT;
}

tbr_rail *tbr_shm_rail(int socket_fd, int memory_fd, bool dialler, int peer_pid)
{
    struct shm_rail *shm = aligned_alloc(_Alignof(struct shm_rail), sizeof *shm);
    if (!shm)
        return NULL;
    *shm = (struct shm_rail){
        .rail = {.kind = &shm_kind, .fd = os_duplicate(socket_fd), .peer_pid = peer_pid}};
    copy_pool_init(&shm->pool);
    if (shm->rail.fd < 0 || !(shm->mapping = os_map_sealed(memory_fd, TBR_SHM_BYTES))) {
        shm_close(&shm->rail);
        return NULL;
    }
    shm->out = &shm->mapping[dialler];
    shm->in = &shm->mapping[!dialler];
    atomic_store(&shm->in->controls.reader_pulls, tbr_shm_can_pull(peer_pid));
    atomic_store(&shm->in->controls.reader_maps, true);
    return &shm->rail;
}
