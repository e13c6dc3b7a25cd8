/* Copying an array that is not contiguous. numpy's own copy would crash on memory that faults. */
#include <string.h>

#include "aiotbrdma.h"
#include "util/faults.h"

static inline void copy_items(uint8_t *target, int64_t target_stride, const uint8_t *source,
                              int64_t source_stride, int64_t count, size_t item_bytes)
{
    for (int64_t at = 0; at < count; at++)
        memcpy(target + at * target_stride, source + at * source_stride, item_bytes);
}

static void copy_axes(uint8_t *target, const uint8_t *source, const struct tbr_axis *axis,
                      unsigned count, size_t item_bytes)
{
    int64_t length = axis->length, to = axis->target_stride, from = axis->source_stride;
    if (count > 1) {
        for (int64_t at = 0; at < length; at++)
            copy_axes(target + at * to, source + at * from, axis + 1, count - 1, item_bytes);
    } else if (to == from && to == (int64_t)item_bytes) {
        memcpy(target, source, (size_t)length * item_bytes);
    } else {
        /* With a constant size, each copy is one instruction. */
        switch (item_bytes) {
#define ITEMS_OF(size) \
    case size: \
        copy_items(target, to, source, from, length, size); \
        break
            ITEMS_OF(1);
            ITEMS_OF(2);
            ITEMS_OF(4);
            ITEMS_OF(8);
        default:
            copy_items(target, to, source, from, length, item_bytes);
        }
    }
}

bool tbr_copy_strided(uintptr_t target, uintptr_t source, const struct tbr_axis *axes,
                      unsigned count, uint64_t item_bytes)
{
    TRY_ACCESS(copy_axes((uint8_t *)target, (const uint8_t *)source, axes, count, item_bytes));
}
