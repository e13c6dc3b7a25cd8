/* CRC32C (Castagnoli), by the CPU's instructions where it has them. */
#ifndef TBR_CRC32C_H
#define TBR_CRC32C_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Continues `crc`, which is 0 at the start of the data. */
uint32_t crc32c(uint32_t crc, const void *data, size_t nbytes);

/* From the slowest to the fastest. All give the same result. */
enum crc32c_method {
    CRC32C_TABLES,
    CRC32C_INSTRUCTION,
    CRC32C_FOLD_128, /* PMULL */
    CRC32C_FOLD_256, /* VPCLMULQDQ, with AVX2 */
    CRC32C_FOLD_512  /* and with AVX-512 */
};

/* Returns false if this CPU lacks the method. The fastest is chosen when the program starts. */
bool crc32c_choose(enum crc32c_method wanted);

#endif
