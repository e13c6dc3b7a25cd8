/* Combining arrays element by element. Every path gives the same bits on every CPU. */
#ifndef TBR_REDUCE_H
#define TBR_REDUCE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A reduction is an enum tbr_element or-ed with an enum tbr_operator. Returns 0 for an unknown one.
 */
size_t reduction_element_bytes(unsigned reduction);
/* As tbr_reduce. */
void reduce(unsigned reduction, uint8_t *target, const uint8_t *first, const uint8_t *second,
            size_t nbytes);
void reduce_portable(unsigned reduction, uint8_t *target, const uint8_t *first,
                     const uint8_t *second, size_t nbytes);
bool reduce_has_vectors(void);

#endif
