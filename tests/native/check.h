/* What the C tests share: a check that is never compiled out, and seeded randomness. */
#ifndef TBR_CHECK_H
#define TBR_CHECK_H

#include <inttypes.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "util/numbers.h"

extern _Thread_local uint64_t seed, random_state;

#ifdef NDEBUG
#error "the tests rely on the product's assertions"
#endif

#define CHECK(condition) \
    do { \
        if (!(condition)) { \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
            abort(); \
        } \
    } while (0)

static inline uint64_t random_word(void)
{
    return scramble(random_state += UINT64_C(0x9e3779b97f4a7c15));
}

static inline uint64_t below(uint64_t limit)
{
    return limit ? random_word() % limit : 0;
}

static inline bool one_in(uint64_t count)
{
    return count && !below(count);
}

static inline void fill_randomly(uint8_t *bytes, size_t nbytes)
{
    uint64_t word = 0;
    for (size_t at = 0; at < nbytes; at++, word >>= 8)
        bytes[at] = (uint8_t)(at % 8 ? word : (word = random_word()));
}

/* After a failed check, or an assertion of the product's. */
static inline void tell_seed(int signal)
{
    (void)signal;
    fprintf(stderr, "seed %" PRIu64 " failed\n", seed);
}

/* For a program whose arguments are FIRST_SEED COUNT. */
static inline int run_seeds(int count, char **arguments, void (*run)(void))
{
    CHECK(count == 3);
    signal(SIGABRT, tell_seed);
    uint64_t first = strtoull(arguments[1], NULL, 10), seeds = strtoull(arguments[2], NULL, 10);
    for (seed = first; seed < first + seeds; seed++)
        run();
    printf("%" PRIu64 " seeds passed\n", seeds);
    return 0;
}

#endif
