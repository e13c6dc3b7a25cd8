/* What the CPU can do with a range of this process's addresses. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "os.h"
#include "util/faults.h"

enum { POPULATE_READ = 22, POPULATE_WRITE = 23 }; /* since Linux 5.14 */

/* Returns 0 or an errno, which is EINVAL for a driver's mapping, or one without that right. */
static int populate(const void *memory, size_t nbytes, int advice)
{
    size_t lead = (uintptr_t)memory % (size_t)getpagesize();
    void *page = (void *)((uintptr_t)memory - lead);
    bool is_known = !madvise(page, 0, advice);
    return (is_known ? madvise(page, lead + nbytes, advice) : msync(page, lead + nbytes, MS_ASYNC))
               ? errno
               : 0;
}

static bool has_rights(uintptr_t start, uintptr_t end, bool for_writing)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return false;
    unsigned long low, high;
    char rights[5];
    while (start < end && fscanf(maps, "%lx-%lx %4s%*[^\n]", &low, &high, rights) == 3)
        if (low <= start && start < high && rights[0] == 'r' && (!for_writing || rights[1] == 'w'))
            start = high;
    fclose(maps);
    return start >= end;
}

static bool try_both_ends(const volatile uint8_t *memory, size_t nbytes)
{
    TRY_ACCESS((void)(memory[0] + memory[nbytes - 1]));
}

bool os_memory_is_usable(void *memory, size_t nbytes, bool for_writing)
{
    if (!nbytes || nbytes > SIZE_MAX / 2)
        return !nbytes;
    int error = populate(memory, nbytes, for_writing ? POPULATE_WRITE : POPULATE_READ);
    if (error != EINVAL || !has_rights((uintptr_t)memory, (uintptr_t)memory + nbytes, for_writing))
        return !error;
    faults_install();
    return try_both_ends(memory, nbytes);
}

bool os_memory_is_drivers(const void *memory)
{
    return populate(memory, 1, POPULATE_READ) == EINVAL;
}
