#include "user_memory.h"

#ifdef __x86_64__
#include <smmintrin.h>
#endif

#include "crc32c.h"
#include "util/faults.h"
#include "util/numbers.h"
#include "util/store.h"

#define LEAST_PAGE (4 * KIB)
#define PREFETCHED_BYTES (2 * KIB)

bool try_copy(void *target, const void *source, size_t nbytes)
{
    TRY_ACCESS(memcpy(target, source, nbytes));
}

#ifdef __x86_64__
/* A plain load from write-combined memory crosses the bus by itself. These fetch a whole line. */
__attribute__((target("sse4.1"))) static size_t stream_in(uint8_t *target, const uint8_t *source,
                                                          size_t nbytes)
{
    size_t done = smaller(-(uintptr_t)source % sizeof(__m128i), nbytes);
    memcpy(target, source, done);
    _mm_mfence(); /* or they could be older than the store that announced the data */
#pragma GCC unroll 4
    for (; done + sizeof(__m128i) <= nbytes; done += sizeof(__m128i))
        _mm_storeu_si128((void *)(target + done), _mm_stream_load_si128((void *)(source + done)));
    return done;
}
#endif

static void copy_uncached(uint8_t *target, const uint8_t *source, size_t nbytes)
{
    size_t done = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("sse4.1"))
        done = stream_in(target, source, nbytes);
#endif
    memcpy(target + done, source + done, nbytes - done);
}

bool try_copy_uncached(void *target, const void *source, size_t nbytes)
{
    TRY_ACCESS(copy_uncached(target, source, nbytes));
}

bool try_store_in_order(uint8_t *target, const uint8_t *source, size_t nbytes)
{
    TRY_ACCESS(store_in_order(target, source, nbytes));
}

bool try_space_store(const struct space *space, size_t start, const uint8_t *bytes, size_t nbytes)
{
    TRY_ACCESS(space_store(space, start, bytes, nbytes));
}

bool try_piece_load(const struct piece *piece, uint8_t *bytes, size_t nbytes)
{
    TRY_ACCESS(piece_load(piece, bytes, nbytes));
}

/* The CPU cannot foresee where the next run begins, so each is fetched during the one before. */
static uint32_t space_crc(const struct space *space, size_t nbytes, uint32_t crc)
{
    struct iovec next = space_run(space, 0, nbytes);
    for (size_t done = 0; done < nbytes;) {
        struct iovec run = next;
        if ((done += run.iov_len) < nbytes) {
            next = space_run(space, done, nbytes - done);
            for (size_t at = 0; at < smaller(next.iov_len, PREFETCHED_BYTES); at += 64)
                __builtin_prefetch((const uint8_t *)next.iov_base + at);
        }
        crc = crc32c(crc, run.iov_base, run.iov_len);
    }
    return crc;
}

bool try_space_crc(const struct space *space, size_t nbytes, uint32_t *crc)
{
    TRY_ACCESS(*crc = space_crc(space, nbytes, *crc));
}

static void probe(const struct piece *piece, bool every_page)
{
    struct space space = space_of_piece(piece);
    for (size_t done = every_page ? 0 : piece->nbytes - 1; done < piece->nbytes;) {
        struct iovec run = space_run(&space, done, piece->nbytes - done);
        (void)*(const volatile uint8_t *)run.iov_base;
        done += smaller(run.iov_len, LEAST_PAGE - (uintptr_t)run.iov_base % LEAST_PAGE);
    }
}

bool try_piece_probe(const struct piece *piece, bool every_page)
{
    TRY_ACCESS(probe(piece, every_page));
}
