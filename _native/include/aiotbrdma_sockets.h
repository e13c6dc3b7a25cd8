/* A pump is a thread that runs tunnels. A tunnel joins a TCP socket to a channel, whose other end
 * is another tunnel. This header is also the cffi declaration. */
#ifndef AIOTBRDMA_SOCKETS_H
#define AIOTBRDMA_SOCKETS_H

#include "aiotbrdma.h"

typedef struct tbr_pump tbr_pump;
typedef struct tbr_tunnel tbr_tunnel;

enum tbr_pump_limit {
    TBR_CHUNK_BYTES = 262144, /* the largest message on a tunnel's channel */
    TBR_MOST_CHUNKS = 16      /* that one direction of a tunnel may hold */
};

/* Each direction of a tunnel may always have one chunk. All others share `spare_chunks`. */
tbr_pump *tbr_pump_new(tbr_engine *engine, unsigned spare_chunks);
/* Frees its tunnels too. Their connections must have ended. */
void tbr_pump_free(tbr_pump *pump);
/* Readable when a tunnel has ended. */
int tbr_pump_fd(tbr_pump *pump);
/* Frees a tunnel that has ended, and returns its tag, or else 0. Its channel is then unused. */
uint64_t tbr_pump_reap(tbr_pump *pump);

/* Duplicates the descriptor. The connection must not be freed before the tunnel is. `tag` is not
 * 0. Returns NULL and sets errno on failure. */
tbr_tunnel *tbr_tunnel_new(tbr_pump *pump, uint64_t tag, tbr_connection *connection,
                           uint32_t channel, int socket_fd);
/* Returns whether all that its socket will ever give has been posted. One that gives nothing from
 * one of these calls to the next is taken to have ended, and the peer's gets no end of stream. */
bool tbr_tunnel_drain(tbr_tunnel *tunnel);

#endif
