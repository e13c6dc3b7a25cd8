/* The checksum and the reductions: the CPU's instructions against the portable code. The digest
 * that it prints must be the same on every CPU. */
#include <string.h>

#include "aiotbrdma.h"
#include "check.h"
#include "core/crc32c.h"
#include "core/reduce.h"

_Thread_local uint64_t seed, random_state;

enum { BYTES = 2 << 16 };
static _Alignas(8) uint8_t source[BYTES + 8], fast[BYTES], portable[BYTES];

/* By the definition. */
static uint32_t bit_by_bit(uint32_t crc, const uint8_t *bytes, size_t nbytes)
{
    uint32_t state = ~crc;
    for (size_t bit = 0; bit < 8 * nbytes; bit++)
        state = state >> 1 ^ ((state ^ bytes[bit / 8] >> bit % 8) & 1 ? 0x82f63b78 : 0);
    return ~state;
}

static void check_checksums(void)
{
    /* The check value of CRC-32C, and the first test vector of RFC 3720. */
    CHECK(crc32c(0, "123456789", 9) == 0xe3069283);
    CHECK(crc32c(0, (uint8_t[32]){0}, 32) == 0x8a9136aa);
    fill_randomly(source, BYTES);
    for (size_t round = 0; round < 1800; round++) {
        size_t start = below(64), nbytes = round < 1600 ? round : below(40000);
        size_t split = one_in(2) ? 0 : below(nbytes + 1);
        uint32_t salt = (uint32_t)random_word(), first = crc32c(salt, source + start, split);
        CHECK(crc32c(first, source + start + split, nbytes - split) ==
              bit_by_bit(salt, source + start, nbytes));
    }
}

/* Random bits seldom make an infinity or a zero, and never meet their equal. */
static void sprinkle_edges(uint8_t *bytes, size_t element_bytes)
{
    static const uint16_t tops[] = {0,      0x8000, 0x7c00, 0xfc00, 0x7f80,
                                    0xff80, 0x7ff0, 0xfff0, 0x7fff};
    for (size_t at = 0; element_bytes > 1 && at < 4096; at += element_bytes) {
        memset(bytes + at, 0, element_bytes);
        memcpy(bytes + at + element_bytes - 2, &tops[below(sizeof tops / 2)], 2);
    }
}

static uint32_t check_reduction(unsigned reduction, uint32_t digest)
{
    size_t element_bytes = reduction_element_bytes(reduction), shift = below(8);
    size_t nbytes = BYTES - element_bytes * below(40);
    fill_randomly(fast, BYTES);
    fill_randomly(source, BYTES + 8);
    sprinkle_edges(fast, element_bytes);
    sprinkle_edges(source + shift, element_bytes);
    memcpy(portable, fast, BYTES);
    reduce(reduction, fast, fast, source + shift, nbytes);
    reduce_portable(reduction, portable, portable, source + shift, nbytes);
    CHECK(!memcmp(fast, portable, BYTES));
    return crc32c(digest, fast, BYTES);
}

int main(void)
{
    uint32_t digest = 0;
    printf("checksums ");
    for (enum crc32c_method method = CRC32C_TABLES; method <= CRC32C_FOLD_512; method++) {
        if (crc32c_choose(method)) {
            check_checksums();
            printf("%d", method);
        }
    }
    random_state = 0;
    for (unsigned round = 0; round < 4; round++)
        for (unsigned op = TBR_SUM; op <= TBR_PRODUCT; op += TBR_MINIMUM)
            for (unsigned element = TBR_INT8; element <= TBR_FLOAT64; element++)
                digest = check_reduction(element | op, digest);
    printf(" vectors %d digest %08x\n", reduce_has_vectors(), digest);
    return 0;
}
