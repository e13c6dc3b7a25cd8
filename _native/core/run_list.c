/* Listing where the bytes of one outgoing payload lie. */
#include <stdlib.h>

#include "session.h"

bool run_list_add(struct run_list **place, void *memory, size_t nbytes)
{
    struct run_list *list = *place;
    size_t count = list ? list->runs.count : 0;
    if (!list || count == list->capacity) {
        size_t capacity = larger(4 * count, 16);
        if (!(list = realloc(list, sizeof *list + capacity * sizeof *list->entries)))
            return false;
        list->capacity = capacity;
        *place = list;
    }
    uint64_t start = count ? list->entries[count - 1].end : 0;
    list->entries[count] = (struct tbr_run){memory, start + nbytes};
    list->runs = (struct runs){list->entries, 0, count + 1};
    return true;
}

bool run_list_add_space(struct run_list **place, const struct space *space)
{
    for (size_t done = 0; done < space->nbytes;) {
        struct iovec run = space_run(space, done, space->nbytes - done);
        if (!run_list_add(place, run.iov_base, run.iov_len))
            return false;
        done += run.iov_len;
    }
    return true;
}
