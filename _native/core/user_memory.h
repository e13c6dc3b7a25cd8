/* Accesses to a program's memory. Each returns false if that refused (faulted), perhaps halfway. */
#ifndef TBR_USER_MEMORY_H
#define TBR_USER_MEMORY_H

#include "piece.h"

bool try_copy(void *target, const void *source, size_t nbytes);
bool try_copy_uncached(void *target, const void *source, size_t nbytes);
bool try_store_in_order(uint8_t *target, const uint8_t *source, size_t nbytes);
bool try_space_store(const struct space *space, size_t start, const uint8_t *bytes, size_t nbytes);
bool try_piece_load(const struct piece *piece, uint8_t *bytes, size_t nbytes);
/* Continues `crc` over the first `nbytes`. */
bool try_space_crc(const struct space *space, size_t nbytes, uint32_t *crc);
/* Loads the last byte, where a file that has shrunk is missing; or a byte of every page. */
bool try_piece_probe(const struct piece *piece, bool every_page);

#endif
