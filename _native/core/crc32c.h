/* CRC32C (Castagnoli), by the CPU's instructions where it has them. */
#ifndef TBR_CRC32C_H
#define TBR_CRC32C_H

#include <stddef.h>
#include <stdint.h>

/* Continues `crc`, which is 0 at the start of the data. */
uint32_t crc32c(uint32_t crc, const void *data, size_t nbytes);
/* The same result from tables alone. */
uint32_t crc32c_portable(uint32_t crc, const void *data, size_t nbytes);

#endif
