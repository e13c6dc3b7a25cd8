/* Folding by carry-less multiplication. crc32c.c includes this once for each width of vector, with
 * FOLD as the function's name, FOLD_TARGET, VECTOR, and PRODUCTS(a, b): in each 16 bytes, the
 * product of the low words plus that of the high words. */

/* Shortens the data to one vector that has the same checksum. There must be FOLD_WAYS of them. */
FOLD_TARGET static uint32_t FOLD(uint32_t state, const uint8_t *bytes, size_t nbytes)
{
    VECTOR sums[FOLD_WAYS], next, far, near;
    memcpy(&far, fold_factors[0], sizeof far);
    memcpy(&near, fold_factors[1], sizeof near);
#pragma GCC unroll 8
    for (size_t way = 0; way < FOLD_WAYS; way++) {
        memcpy(&next, bytes + way * sizeof next, sizeof next);
        sums[way] = next;
    }
    sums[0] ^= (VECTOR){state};
    size_t done = sizeof sums;
    for (; done + sizeof sums <= nbytes; done += sizeof sums) {
#pragma GCC unroll 8
        for (size_t way = 0; way < FOLD_WAYS; way++) {
            /* The CPU's own prefetcher stops at the end of each page. */
            if (way * sizeof next % 64 == 0)
                __builtin_prefetch(bytes + done + way * sizeof next + FOLD_PREFETCH);
            memcpy(&next, bytes + done + way * sizeof next, sizeof next);
            sums[way] = PRODUCTS(sums[way], far) ^ next;
        }
    }
    VECTOR sum = sums[0];
#pragma GCC unroll 8
    for (size_t way = 1; way < FOLD_WAYS; way++)
        sum = PRODUCTS(sum, near) ^ sums[way];
    for (; done + sizeof next <= nbytes; done += sizeof next) {
        memcpy(&next, bytes + done, sizeof next);
        sum = PRODUCTS(sum, near) ^ next;
    }
    uint8_t rest[sizeof sum];
    memcpy(rest, &sum, sizeof sum);
    return by_words(by_words(0, rest, sizeof rest), bytes + done, nbytes - done);
}

#undef FOLD
#undef FOLD_TARGET
#undef VECTOR
#undef PRODUCTS
