/* Storing for a program that watches its buffer. memcpy stores in any order, and some bytes twice.
 */
#ifndef TBR_STORE_H
#define TBR_STORE_H

#include <stdint.h>
#include <string.h>

#define STORE_AS(type, target, source) \
    do { \
        type value_; \
        memcpy(&value_, source, sizeof value_); \
        __atomic_store_n((type *)(void *)(target), value_, __ATOMIC_RELEASE); \
    } while (0)

/* Stores the widest aligned unit of less than a word that fits, and returns its size. */
static inline size_t store_part_of_word(uint8_t *target, const uint8_t *source, size_t nbytes)
{
    if (nbytes >= 4 && (uintptr_t)target % 4 == 0) {
        STORE_AS(uint32_t, target, source);
        return 4;
    }
    if (nbytes >= 2 && (uintptr_t)target % 2 == 0) {
        STORE_AS(uint16_t, target, source);
        return 2;
    }
    STORE_AS(uint8_t, target, source);
    return 1;
}

/* In ascending order, each byte once, and each aligned word of up to 8 bytes in one step. */
static inline void store_in_order(uint8_t *target, const uint8_t *source, size_t nbytes)
{
    size_t done = 0;
    while (done < nbytes && (uintptr_t)(target + done) % 8)
        done += store_part_of_word(target + done, source + done, nbytes - done);
#pragma GCC unroll 8
    for (size_t words = (nbytes - done) / 8; words; words--, done += 8)
        STORE_AS(uint64_t, target + done, source + done);
    while (done < nbytes)
        done += store_part_of_word(target + done, source + done, nbytes - done);
}

#endif
