/* Lending a payload on a shm rail, fetching it, and calling it back. The reader has the kernel copy
 * it, or if it lies in a block, maps that and copies it itself. */
#include <errno.h>
#include <sched.h>
#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "shm.h"
#include "util/faults.h"

#define RECALL_PATIENCE (2 * SECOND)
#define LINE 64
#define GULP (2 * LINE)
/* A transfer this large would push itself out of the cache, so its stores go past that. */
#define BEYOND_CACHE (16 * MIB)

/* ---- The lender ---- */

bool shm_can_lend(struct shm_rail *shm, const struct piece *piece, struct block *block)
{
    struct controls *controls = &shm->out->controls;
    *block = (struct block){0};
    return piece->extent.owner && ((atomic_load(&controls->reader_maps) &&
                                    blocks_find(piece->data, piece->nbytes, block)) ||
                                   atomic_load(&controls->reader_pulls));
}

size_t shm_lend(struct shm_rail *shm, const struct piece *piece, const struct block *block)
{
    struct controls *controls = &shm->out->controls;
    if (shm->lent - atomic_load(&controls->returned) >= LOANS)
        return 0;
    struct loan *loan = &controls->loans[shm->lent++ % LOANS];
    uintptr_t address = (uintptr_t)piece->data;
    atomic_store_explicit(&loan->position, shm->written, memory_order_relaxed);
    atomic_store_explicit(&loan->address, address, memory_order_relaxed);
    atomic_store_explicit(&loan->nbytes, piece->nbytes, memory_order_relaxed);
    atomic_store_explicit(&loan->inode, block->inode, memory_order_relaxed);
    atomic_store_explicit(&loan->fd, (uint64_t)block->fd, memory_order_relaxed);
    atomic_store_explicit(&loan->offset, address - (uintptr_t)block->memory, memory_order_relaxed);
    atomic_store(&controls->lent, shm->lent);
    return piece->nbytes;
}

static void await_pull(const struct shm_rail *shm, struct puller *puller)
{
    uint64_t pulls = atomic_load(&puller->pulls), began = os_now();
    if (pulls % 2 == 0)
        return;
    atomic_store(&puller->source[1], 0);
    while (atomic_load(&puller->pulls) == pulls && os_now() - began < RECALL_PATIENCE &&
           os_thread_may_be_copying(shm->rail.peer_pid, atomic_load(&puller->thread_id)))
        sched_yield();
}

void shm_recall(tbr_rail *rail, const void *memory, size_t nbytes)
{
    struct shm_rail *shm = (struct shm_rail *)(void *)rail;
    struct controls *controls = &shm->out->controls;
    uint64_t outstanding = smaller(shm->lent - atomic_load(&controls->returned), LOANS);
    bool recalled = false;
    for (uint64_t at = shm->lent - outstanding; at != shm->lent; at++) {
        counter *address = &controls->loans[at % LOANS].address;
        if (atomic_load(address) - (uintptr_t)memory < nbytes)
            recalled |= atomic_exchange(address, 0) != 0;
    }
    for (unsigned member = 0; recalled && member < COPY_POOL_SIZE; member++)
        await_pull(shm, &controls->pullers[member]);
}

/* ---- The reader ---- */

struct fetch {
    struct shm_rail *shm;
    struct loan *loan;
    const struct space *space;
    const uint8_t *mapped;
    bool past_cache;
    atomic_bool failed;
};

static bool pull_into(struct fetch *fetch, unsigned member, size_t start, size_t nbytes,
                      const struct iovec *runs, size_t run_count)
{
    struct controls *controls = &fetch->shm->in->controls;
    struct puller *puller = &controls->pullers[member];
    ssize_t count = 0;
    /* A recall of another loan may void this pull too. */
    for (int attempt = 0; attempt < 4 && !count; attempt++) {
        atomic_store(&puller->thread_id, os_thread_id());
        atomic_store(&puller->source[0],
                     atomic_load(&fetch->loan->address) + fetch->shm->pulled + start);
        atomic_store(&puller->source[1], nbytes);
        atomic_fetch_add(&puller->pulls, 1);
        if (atomic_load(&fetch->loan->address))
            count =
                os_read_process(fetch->shm->rail.peer_pid, runs, run_count, (void *)puller->source);
        atomic_fetch_add(&puller->pulls, 1);
    }
    if (count == -EPERM || count == -ENOSYS)
        atomic_store(&controls->reader_pulls, false);
    if (count != (ssize_t)nbytes)
        fetch->failed = true;
    return count == (ssize_t)nbytes;
}

static void pull_narrow_rows(struct fetch *fetch, unsigned member, size_t start, size_t nbytes)
{
    _Alignas(LINE) uint8_t staged[64 * KIB];
    for (size_t end = start + nbytes; start < end; start += nbytes) {
        nbytes = smaller(end - start, sizeof staged);
        if (pull_into(fetch, member, start, nbytes, &(struct iovec){staged, nbytes}, 1) &&
            !try_space_store(fetch->space, start, staged, nbytes))
            fetch->failed = true;
    }
}

static void pull(void *job, unsigned member, size_t start, size_t nbytes)
{
    struct fetch *fetch = job;
    struct iovec runs[MAX_RUNS];
    size_t listed = nbytes;
    if (fetch->space->rows && fetch->space->rows->row_bytes < NARROW_ROW)
        pull_narrow_rows(fetch, member, start, nbytes);
    else
        pull_into(fetch, member, start, nbytes, runs,
                  space_runs(fetch->space, start, &listed, runs, MAX_RUNS));
}

/* The loan is checked between loading bytes and storing them. So however long this thread was
 * stopped, nothing is stored that the lender put there after a recall. */
static inline bool is_still_lent(const struct loan *loan)
{
    atomic_thread_fence(memory_order_acquire);
    return atomic_load_explicit(&loan->address, memory_order_relaxed) != 0;
}

static bool copy_few(const struct loan *loan, uint8_t *target, const uint8_t *source, size_t nbytes)
{
    uint8_t gulp[GULP];
    memcpy(gulp, source, nbytes);
    bool is_lent = is_still_lent(loan);
    if (is_lent)
        memcpy(target, gulp, nbytes);
    return is_lent;
}

/* The target is aligned to a line. */
static inline bool copy_gulp(const struct loan *loan, uint8_t *target, const uint8_t *source,
                             bool past_cache)
{
#ifdef __SSE2__
    __m128i gulp[GULP / 16];
    for (size_t at = 0; at < GULP / 16; at++)
        gulp[at] = _mm_loadu_si128((const __m128i *)(const void *)source + at);
    if (!is_still_lent(loan))
        return false;
    for (size_t at = 0; at < GULP / 16; at++)
        if (past_cache)
            _mm_stream_si128((__m128i *)(void *)target + at, gulp[at]);
        else
            _mm_store_si128((__m128i *)(void *)target + at, gulp[at]);
    return true;
#else
    (void)past_cache;
    return copy_few(loan, target, source, GULP);
#endif
}

static void copy_run(struct fetch *fetch, uint8_t *target, const uint8_t *source, size_t nbytes)
{
    const struct loan *loan = fetch->loan;
    const bool past_cache = fetch->past_cache;
    size_t done = smaller(-(uintptr_t)target % LINE, nbytes);
    bool is_lent = copy_few(loan, target, source, done);
    for (; is_lent && done + GULP <= nbytes; done += GULP) {
        /* The CPU's own prefetcher stops at the end of each page. */
        __builtin_prefetch(source + done + 2048);
        __builtin_prefetch(source + done + 2048 + LINE);
        is_lent = copy_gulp(loan, target + done, source + done, past_cache);
    }
    if (!is_lent || !copy_few(loan, target + done, source + done, nbytes - done))
        fetch->failed = true;
}

static void copy_runs(struct fetch *fetch, size_t start, size_t nbytes)
{
    for (size_t end = start + nbytes; start < end;) {
        struct iovec run = space_run(fetch->space, start, end - start);
        copy_run(fetch, run.iov_base, fetch->mapped + start, run.iov_len);
        start += run.iov_len;
    }
}

static bool try_copy_runs(struct fetch *fetch, size_t start, size_t nbytes)
{
    TRY_ACCESS(copy_runs(fetch, start, nbytes));
}

static void copy_mapped(void *job, unsigned member, size_t start, size_t nbytes)
{
    (void)member;
    struct fetch *fetch = job;
    if (!try_copy_runs(fetch, start, nbytes))
        fetch->failed = true;
#ifdef __SSE2__
    _mm_sfence();
#endif
}

static const uint8_t *find_mapped(struct shm_rail *shm, const struct loan *loan, uint64_t length)
{
    uint64_t inode = atomic_load(&loan->inode), offset = atomic_load(&loan->offset);
    if (!inode)
        return NULL;
    const struct block *view =
        views_find(&shm->views, shm->rail.peer_pid, (int)atomic_load(&loan->fd), inode);
    if (view && offset <= view->nbytes && length <= view->nbytes - offset)
        return view->memory + offset + shm->pulled;
    /* Unless it was recalled, the block is there, and we may not map it. */
    if (atomic_load(&loan->address))
        atomic_store(&shm->in->controls.reader_maps, false);
    return NULL;
}

/* The kernel does not say which side of a pull has failed. */
static bool can_store(const struct space *space, size_t nbytes)
{
    for (size_t done = 0; done < nbytes;) {
        struct iovec run = space_run(space, done, nbytes - done);
        if (!os_memory_is_usable(run.iov_base, run.iov_len, true))
            return false;
        done += run.iov_len;
    }
    return true;
}

ssize_t shm_read_loan(struct shm_rail *shm, struct loan *loan, const struct space *space,
                      bool *spoiled)
{
    uint64_t length = atomic_load(&loan->nbytes);
    if (length <= shm->pulled || length > TBR_MAX_STRIPE)
        return -EPROTO;
    size_t nbytes = smaller(length - shm->pulled, space->nbytes);
    if (space->data) {
        struct fetch fetch = {
            .shm = shm,
            .loan = loan,
            .space = space,
            .mapped = find_mapped(shm, loan, length),
            .past_cache = space->extent.nbytes >= BEYOND_CACHE && nbytes > TBR_MAX_STRIPE / 2,
        };
        copy_task *task = fetch.mapped ? copy_mapped : pull;
        /* What goes to the core's own buffer is used by this thread next, so it belongs in its
         * cache. */
        if (space->extent.owner)
            copy_pool_run(&shm->pool, task, &fetch, nbytes);
        else
            task(&fetch, 0, 0, nbytes);
        if (fetch.failed && !can_store(space, nbytes))
            return -EFAULT;
        *spoiled |= fetch.failed;
    }
    shm->pulled += nbytes;
    if (shm->pulled == length) {
        shm->pulled = 0;
        atomic_store(&shm->in->controls.returned, ++shm->returned);
    }
    return (ssize_t)nbytes;
}
