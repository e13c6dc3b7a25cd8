#include "crc32c.h"

#include <stdbool.h>
#include <string.h>

#if defined(__x86_64__)
#include <nmmintrin.h>
#define CRC_INSTRUCTIONS __attribute__((target("sse4.2")))
#define CRC_WORD(state, word) ((uint32_t)_mm_crc32_u64(state, word))
#define CRC_BYTE(state, byte) _mm_crc32_u8(state, byte)
#define CPU_HAS_CRC() (__builtin_cpu_init(), __builtin_cpu_supports("sse4.2"))
#elif defined(__aarch64__)
#include <sys/auxv.h>
#ifdef __clang__
#define CRC_INSTRUCTIONS __attribute__((target("crc")))
#define CRC_WORD(state, word) __builtin_arm_crc32cd(state, word)
#define CRC_BYTE(state, byte) __builtin_arm_crc32cb(state, byte)
#else
#include <arm_acle.h>
#define CRC_INSTRUCTIONS __attribute__((target("+crc")))
#define CRC_WORD(state, word) __crc32cd(state, word)
#define CRC_BYTE(state, byte) __crc32cb(state, byte)
#endif
#define CPU_HAS_CRC() (getauxval(AT_HWCAP) & HWCAP_CRC32)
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

uint32_t crc32c_portable(uint32_t crc, const void *data, size_t nbytes)
{
    const uint8_t *bytes = data;
    uint32_t state = ~crc;
    for (; nbytes >= 8; nbytes -= 8, bytes += 8) {
        uint64_t word = load_word(bytes) ^ state;
        state = 0;
        for (int at = 0; at < 8; at++)
            state ^= byte_tables[7 - at][(word >> (8 * at)) & 0xff];
    }
    while (nbytes--)
        state = table_step(state, *bytes++);
    return ~state;
}

#ifdef CRC_INSTRUCTIONS
/* The instruction takes three cycles but starts every cycle, so three blocks run side by side. */
enum { BLOCK = 1024 };

static bool has_instructions;
/* What a block of zeros makes of each byte of the state. */
static uint32_t block_tables[4][256];

static uint32_t skip_block(uint32_t state)
{
    return block_tables[0][state & 0xff] ^ block_tables[1][(state >> 8) & 0xff] ^
           block_tables[2][(state >> 16) & 0xff] ^ block_tables[3][state >> 24];
}

static void prepare_instructions(void)
{
    has_instructions = CPU_HAS_CRC();
    for (unsigned bit = 0; bit < 32; bit++) {
        uint32_t image = UINT32_C(1) << bit;
        for (int at = 0; at < BLOCK; at++)
            image = table_step(image, 0);
        for (unsigned byte = 0; byte < 256; byte++)
            if (byte >> (bit % 8) & 1)
                block_tables[bit / 8][byte] ^= image;
    }
}

CRC_INSTRUCTIONS static uint32_t by_instructions(uint32_t crc, const uint8_t *bytes, size_t nbytes)
{
    uint32_t state = ~crc;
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
    for (; nbytes >= 8; nbytes -= 8, bytes += 8)
        state = CRC_WORD(state, load_word(bytes));
    while (nbytes--)
        state = CRC_BYTE(state, *bytes++);
    return ~state;
}
#endif

__attribute__((constructor)) static void prepare_tables(void)
{
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t state = byte;
        for (int bit = 0; bit < 8; bit++)
            state = (state >> 1) ^ (state & 1 ? REFLECTED_POLYNOMIAL : 0);
        byte_tables[0][byte] = state;
    }
    for (int zeros = 1; zeros < 8; zeros++)
        for (int byte = 0; byte < 256; byte++)
            byte_tables[zeros][byte] = table_step(byte_tables[zeros - 1][byte], 0);
#ifdef CRC_INSTRUCTIONS
    prepare_instructions();
#endif
}

uint32_t crc32c(uint32_t crc, const void *data, size_t nbytes)
{
#ifdef CRC_INSTRUCTIONS
    if (has_instructions)
        return by_instructions(crc, data, nbytes);
#endif
    return crc32c_portable(crc, data, nbytes);
}
