/* A C program's engine and device, which the helper of `aiotbrdma run` sets up. */
#ifndef TBR_HOST_H
#define TBR_HOST_H

#include "aiotbrdma_verbs.h"

/* A process has one, which all its contexts share. */
struct host {
    tbr_device *device;
    uint8_t gid[TBR_GID_BYTES];
};

struct host *host_open(void);
/* False for one that a forked child has inherited. */
bool host_is_ours(const struct host *host);
/* Waits until there is a connection to that device. Returns 0 or an errno. */
int host_reach(const uint8_t *gid);

#endif
