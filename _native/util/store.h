/* Storing for a program that watches the end of its buffer. memcpy stores in any order, and some
 * bytes twice. */
#ifndef TBR_STORE_H
#define TBR_STORE_H

#include <stdint.h>
#include <string.h>

/* The last word is stored once, after all else. If it is not aligned, its bytes go in order. */
static inline void store_in_order(uint8_t *target, const uint8_t *source, size_t nbytes)
{
    uint64_t word;
    size_t done = nbytes > sizeof word ? nbytes - sizeof word : 0;
    if (done)
        memcpy(target, source, done);
    if (nbytes >= sizeof word && (uintptr_t)(target + done) % sizeof word == 0) {
        memcpy(&word, source + done, sizeof word);
        __atomic_store_n((uint64_t *)(void *)(target + done), word, __ATOMIC_RELEASE);
        return;
    }
    for (; done < nbytes; done++)
        __atomic_store_n(target + done, source[done], __ATOMIC_RELEASE);
}

#endif
