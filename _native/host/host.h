/* A C program's engine and device, which the helper of `aiotbrdma run` sets up. */
#ifndef TBR_HOST_H
#define TBR_HOST_H

#include "aiotbrdma_verbs.h"
#include "requests.h"

/* The version scripts decide under which version a name is exported. */
#define EXPORTED __attribute__((visibility("default")))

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
/* Has the helper look for the GIDs that datagrams wait for. */
void host_find_wanted(struct host *host);

/* These three also serve our librdmacm, and need an open host. */

/* Replaces the request by its answer, and returns that one's status. Other threads go on. */
EXPORTED int tbr_host_ask(struct host_packet *packet);
/* A request that needs no answer. */
EXPORTED void tbr_host_tell(const struct host_packet *packet);
/* The function runs on the thread that reads answers, so it must not ask. */
EXPORTED void tbr_host_on_event(void (*take)(const struct host_packet *event));

/* requests.c */
/* Starts reading answers from the socket. */
bool requests_start(int socket);
void requests_forget(void);
/* For a process that exits. It waits for a moment at most. */
void requests_flush(void);

#endif
