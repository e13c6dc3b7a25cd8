/* Blocks of memory that another process of this user can map, and views of that one's blocks. */
#ifndef TBR_BLOCKS_H
#define TBR_BLOCKS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MOST_BLOCKS = 256 };

struct block {
    uint8_t *memory;
    uint64_t nbytes, inode;
    int fd; /* in the process that owns it */
};

struct views {
    struct block blocks[MOST_BLOCKS];
    unsigned count;
};

/* Finds the block of this process that holds all of the range. */
bool blocks_find(const void *data, size_t nbytes, struct block *found);
/* How many this process has freed. A view keeps a freed block's memory in use. */
uint64_t blocks_freed(void);

/* Maps the block if need be. NULL if that process has no such block, or we may not see it. */
const struct block *views_find(struct views *views, int pid, int fd, uint64_t inode);
void views_drop_freed(struct views *views, int pid);
void views_drop_all(struct views *views);

#endif
