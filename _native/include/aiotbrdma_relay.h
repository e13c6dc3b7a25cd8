/* A relay's forwarder: a thread that passes the bytes of relayed rails from one leg to the other,
 * and back. It never looks at them. This header is also the cffi declaration. */
#ifndef AIOTBRDMA_RELAY_H
#define AIOTBRDMA_RELAY_H

#include "aiotbrdma.h"

typedef struct tbr_forwarder tbr_forwarder;

enum tbr_forwarder_limit {
    TBR_CHUNK_BYTES = 131072, /* the largest message on a leg's channel */
    TBR_MOST_CHUNKS = 16      /* that one direction of a rail may hold */
};

/* A channel of a connection to another relay, or else a stream socket. With neither, a leg that
 * has ended. On a channel each end sends an empty message last, and then the channel is clean. */
struct tbr_leg {
    tbr_connection *connection;
    uint32_t channel;
    int socket_fd;
};

/* Each direction of a rail may always have one chunk. All others share `spare_chunks`. */
tbr_forwarder *tbr_forwarder_new(tbr_engine *engine, unsigned spare_chunks);
/* The connections of all legs must have ended. */
void tbr_forwarder_free(tbr_forwarder *forwarder);

/* Joins two legs until both directions have ended, and duplicates their descriptors. Their
 * connections must not be freed until then. `tag` is not 0. Returns 0 or an errno. */
int tbr_forward(tbr_forwarder *forwarder, uint64_t tag, const struct tbr_leg *legs);
/* Readable when a rail has ended. */
int tbr_forwarder_fd(tbr_forwarder *forwarder);
/* The tag of one that has ended, or 0. */
uint64_t tbr_forwarder_reap(tbr_forwarder *forwarder);

#endif
