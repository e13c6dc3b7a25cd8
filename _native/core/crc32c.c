#include "crc32c.h"

#include <assert.h>
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#define CRC_INSTRUCTIONS __attribute__((target("sse4.2")))
#define CRC_WORD(state, word) ((uint32_t)_mm_crc32_u64(state, word))
#define CRC_BYTE(state, byte) _mm_crc32_u8(state, byte)
#elif defined(__aarch64__)
#include <arm_neon.h>
#include <sys/auxv.h>
#ifdef __clang__
#define CRC_INSTRUCTIONS __attribute__((target("crc")))
#define PMULL __attribute__((target("crc,aes")))
#define CRC_WORD(state, word) __builtin_arm_crc32cd(state, word)
#define CRC_BYTE(state, byte) __builtin_arm_crc32cb(state, byte)
#else
#include <arm_acle.h>
#define CRC_INSTRUCTIONS __attribute__((target("+crc")))
#define PMULL __attribute__((target("+crc+crypto")))
#define CRC_WORD(state, word) __crc32cd(state, word)
#define CRC_BYTE(state, byte) __crc32cb(state, byte)
#endif
#endif

#define REFLECTED_POLYNOMIAL UINT32_C(0x82f63b78)

/* byte_tables[n][b]: the state after byte b and n zero bytes. */
static uint32_t byte_tables[8][256];

static uint64_t load_word(const uint8_t *bytes)
{
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

static uint32_t table_step(uint32_t state, uint8_t byte)
{
    return byte_tables[0][(state ^ byte) & 0xff] ^ (state >> 8);
}

static uint32_t by_tables(uint32_t state, const uint8_t *bytes, size_t nbytes)
{
    for (; nbytes >= 8; nbytes -= 8, bytes += 8) {
        uint64_t word = load_word(bytes) ^ state;
        state = 0;
        for (int at = 0; at < 8; at++)
            state ^= byte_tables[7 - at][(word >> (8 * at)) & 0xff];
    }
    while (nbytes--)
        state = table_step(state, *bytes++);
    return state;
}

static uint32_t times_x(uint32_t state, size_t power)
{
    while (power--)
        state = (state >> 1) ^ (state & 1 ? REFLECTED_POLYNOMIAL : 0);
    return state;
}

/* Below this, there is too little to do side by side. */
enum { LONG_DATA = 512 };

typedef uint32_t method(uint32_t state, const uint8_t *bytes, size_t nbytes);
static method *for_short = by_tables, *for_long = by_tables;

#ifdef CRC_INSTRUCTIONS
CRC_INSTRUCTIONS static inline uint32_t by_words(uint32_t state, const uint8_t *bytes,
                                                 size_t nbytes)
{
    for (; nbytes >= 8; nbytes -= 8, bytes += 8)
        state = CRC_WORD(state, load_word(bytes));
    while (nbytes--)
        state = CRC_BYTE(state, *bytes++);
    return state;
}

/* ---- The instruction takes three cycles but starts every cycle, so three blocks take turns. ----
 */

enum { BLOCK = 1024 };

/* What a block of zeros makes of each byte of the state. */
static uint32_t block_tables[4][256];

static uint32_t skip_block(uint32_t state)
{
    return block_tables[0][state & 0xff] ^ block_tables[1][(state >> 8) & 0xff] ^
           block_tables[2][(state >> 16) & 0xff] ^ block_tables[3][state >> 24];
}

CRC_INSTRUCTIONS static uint32_t by_blocks(uint32_t state, const uint8_t *bytes, size_t nbytes)
{
    for (; nbytes >= 3 * BLOCK; nbytes -= 3 * BLOCK, bytes += 3 * BLOCK) {
        uint32_t second = 0, third = 0;
        for (size_t line = 0; line < BLOCK; line += 64) {
            /* Blocks are too short for the CPU's own prefetcher to find. */
            for (size_t ahead = 0; ahead < 3; ahead++)
                __builtin_prefetch(bytes + 3 * BLOCK + 3 * line + 64 * ahead);
#pragma GCC unroll 8
            for (size_t at = line; at < line + 64; at += 8) {
                state = CRC_WORD(state, load_word(bytes + at));
                second = CRC_WORD(second, load_word(bytes + BLOCK + at));
                third = CRC_WORD(third, load_word(bytes + 2 * BLOCK + at));
            }
        }
        state = skip_block(skip_block(state) ^ second) ^ third;
    }
    return by_words(state, bytes, nbytes);
}

static void choose_blocks(void)
{
    memset(block_tables, 0, sizeof block_tables);
    for (unsigned bit = 0; bit < 32; bit++) {
        uint32_t image = by_tables(UINT32_C(1) << bit, (uint8_t[BLOCK]){0}, BLOCK);
        for (unsigned byte = 0; byte < 256; byte++)
            if (byte >> (bit % 8) & 1)
                block_tables[bit / 8][byte] ^= image;
    }
    for_short = by_words;
    for_long = by_blocks;
}

/* ---- Folding ---- */

enum { FOLD_WAYS = 8, FOLD_PREFETCH = 4096 };

/* What moves 16 bytes ahead by FOLD_WAYS vectors, and by one; repeated to fill a vector. */
static uint64_t fold_factors[2][8];

static void choose_folding(method *fold, size_t vector_bytes)
{
    assert(FOLD_WAYS * vector_bytes <= LONG_DATA);
    for (size_t at = 0; at < 16; at++) {
        size_t bits = 8 * vector_bytes * (at < 8 ? FOLD_WAYS : 1);
        fold_factors[at / 8][at % 8] = times_x(UINT32_C(1) << 31, at % 2 ? bits - 33 : bits + 31);
    }
    for_short = by_words;
    for_long = fold;
}
#endif

#if defined(__x86_64__)
#define FOLD fold_256
#define FOLD_TARGET __attribute__((target("sse4.2,avx2,vpclmulqdq")))
#define VECTOR __m256i
#define PRODUCTS(a, b) (_mm256_clmulepi64_epi128(a, b, 0) ^ _mm256_clmulepi64_epi128(a, b, 17))
#include "crc32c_fold.h"

#define FOLD fold_512
#define FOLD_TARGET __attribute__((target("sse4.2,avx512f,vpclmulqdq")))
#define VECTOR __m512i
#define PRODUCTS(a, b) (_mm512_clmulepi64_epi128(a, b, 0) ^ _mm512_clmulepi64_epi128(a, b, 17))
#include "crc32c_fold.h"
#elif defined(__aarch64__)
#define FOLD fold_128
#define FOLD_TARGET PMULL
#define VECTOR uint64x2_t
#define PRODUCTS(a, b) \
    (vreinterpretq_u64_p128(vmull_p64(a[0], b[0])) ^ \
     vreinterpretq_u64_p128(vmull_high_p64(vreinterpretq_p64_u64(a), vreinterpretq_p64_u64(b))))
#include "crc32c_fold.h"
#endif

bool crc32c_choose(enum crc32c_method wanted)
{
#if defined(__x86_64__)
    __builtin_cpu_init();
    bool multiplies = __builtin_cpu_supports("vpclmulqdq");
    if (wanted == CRC32C_FOLD_512 && multiplies && __builtin_cpu_supports("avx512f"))
        return choose_folding(fold_512, 64), true;
    if (wanted == CRC32C_FOLD_256 && multiplies && __builtin_cpu_supports("avx2"))
        return choose_folding(fold_256, 32), true;
    if (wanted == CRC32C_INSTRUCTION && __builtin_cpu_supports("sse4.2"))
        return choose_blocks(), true;
#elif defined(__aarch64__)
    unsigned long features = getauxval(AT_HWCAP);
    if (wanted == CRC32C_FOLD_128 && (features & HWCAP_CRC32) && (features & HWCAP_PMULL))
        return choose_folding(fold_128, 16), true;
    if (wanted == CRC32C_INSTRUCTION && (features & HWCAP_CRC32))
        return choose_blocks(), true;
#endif
    if (wanted == CRC32C_TABLES)
        for_short = for_long = by_tables;
    return wanted == CRC32C_TABLES;
}

__attribute__((constructor)) static void prepare(void)
{
    for (uint32_t byte = 0; byte < 256; byte++)
        byte_tables[0][byte] = times_x(byte, 8);
    for (int zeros = 1; zeros < 8; zeros++)
        for (int byte = 0; byte < 256; byte++)
            byte_tables[zeros][byte] = table_step(byte_tables[zeros - 1][byte], 0);
    for (enum crc32c_method best = CRC32C_FOLD_512; !crc32c_choose(best);)
        best--;
}

uint32_t crc32c(uint32_t crc, const void *data, size_t nbytes)
{
    return ~(nbytes < LONG_DATA ? for_short : for_long)(~crc, data, nbytes);
}
