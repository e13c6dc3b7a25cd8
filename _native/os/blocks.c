#include "blocks.h"

#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "aiotbrdma.h"
#include "os.h"
#include "util/numbers.h"

static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;
static struct block blocks[MOST_BLOCKS];
static atomic_uint block_count;
static _Atomic uint64_t freed;

static void lock_blocks(void)
{
    os_lock(&blocks_lock);
}

static void unlock_blocks(void)
{
    pthread_mutex_unlock(&blocks_lock);
}

/* What a child stores must not reach its parent's arrays. */
static void make_private_in_child(void)
{
    for (struct block *block = blocks; block < blocks + block_count; block++) {
        if (block->fd >= 0)
            mmap(block->memory, block->nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED,
                 block->fd, 0);
        close(block->fd);
        block->fd = -1;
    }
    unlock_blocks();
}

__attribute__((constructor)) static void guard_against_fork(void)
{
    pthread_atfork(lock_blocks, unlock_blocks, make_private_in_child);
}

/* Each takes a descriptor, and the program needs most of those for itself. */
static uint64_t most_blocks(void)
{
    struct rlimit files;
    return getrlimit(RLIMIT_NOFILE, &files) ? 0 : smaller(files.rlim_cur / 8, MOST_BLOCKS);
}

void *tbr_memory_new(uint64_t nbytes)
{
    lock_blocks();
    struct block block = {.nbytes = nbytes};
    if (block_count < most_blocks() &&
        (block.memory = os_memory_new(nbytes, &block.fd, &block.inode)))
        blocks[block_count++] = block;
    unlock_blocks();
    return block.memory;
}

void tbr_memory_free(void *memory)
{
    lock_blocks();
    struct block *entry = blocks;
    while (entry->memory != memory)
        entry++;
    struct block block = *entry;
    *entry = blocks[--block_count];
    close(block.fd);
    freed++;
    unlock_blocks();
    munmap(block.memory, block.nbytes);
}

bool blocks_find(const void *data, size_t nbytes, struct block *found)
{
    if (!block_count)
        return false;
    lock_blocks();
    const struct block *block = blocks, *end = blocks + block_count;
    while (block < end && (uintptr_t)data - (uintptr_t)block->memory >= block->nbytes)
        block++;
    bool holds = block < end && block->fd >= 0 &&
                 (uintptr_t)data + nbytes <= (uintptr_t)block->memory + block->nbytes;
    if (holds)
        *found = *block;
    unlock_blocks();
    return holds;
}

void tbr_memory_identify(const void *memory, int *fd, uint64_t *inode)
{
    struct block block = {.fd = -1};
    blocks_find(memory, 1, &block);
    *fd = block.fd;
    *inode = block.inode;
}

uint64_t blocks_freed(void)
{
    return atomic_load_explicit(&freed, memory_order_relaxed);
}

/* ---- Views ---- */

static void drop(struct views *views, unsigned at)
{
    munmap(views->blocks[at].memory, views->blocks[at].nbytes);
    views->blocks[at] = views->blocks[--views->count];
}

const struct block *views_find(struct views *views, int pid, int fd, uint64_t inode)
{
    for (unsigned at = 0; at < views->count; at++)
        if (views->blocks[at].inode == inode && views->blocks[at].fd == fd)
            return &views->blocks[at];
    struct block view = {.fd = fd, .inode = inode};
    if (!(view.memory = os_map_peer_memory(pid, fd, inode, &view.nbytes)))
        return NULL;
    if (views->count == MOST_BLOCKS)
        drop(views, 0);
    views->blocks[views->count] = view;
    return &views->blocks[views->count++];
}

void views_drop_freed(struct views *views, int pid)
{
    for (unsigned at = views->count; at--;)
        if (!os_peer_has_memory(pid, views->blocks[at].fd, views->blocks[at].inode))
            drop(views, at);
}

void views_drop_all(struct views *views)
{
    while (views->count)
        drop(views, 0);
}
