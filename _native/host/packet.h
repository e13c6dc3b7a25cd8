/* The packets between a program and its helper. The program makes requests, the helper makes calls
 * into the program's engine, and each is answered by one packet. The helper also reports rdma_cm's
 * events. aiotbrdma/_engine/packets.py is the other end. Both come from one build, so the format
 * has no version. */
#ifndef TBR_PACKET_H
#define TBR_PACKET_H

#include <stddef.h>

#include "aiotbrdma_verbs.h"

enum request_kind {
    REQUEST_OPEN,  /* the first packet; the descriptor `id`, of the engine's queue, goes with it */
    REQUEST_REACH, /* is answered once there is a connection to `gid` */
    REQUEST_WANT,  /* likewise, but at once */
    REQUEST_SPEED, /* the answer's `id` is the port's, in Mbit/s */
    REQUEST_FLUSH, /* is answered when what the helper has to say to peers has left */
    REQUEST_RESOLVE, /* replaces the alias `gid` by the GID of the device there with the slot `id`
                      */
    /* Each of these is rdma_cm's call of that name. */
    REQUEST_BIND,
    REQUEST_LISTEN,
    REQUEST_CONNECT,
    REQUEST_ACCEPT,
    REQUEST_REJECT,
    REQUEST_ESTABLISH,
    REQUEST_DISCONNECT,
    REQUEST_DESTROY,
    REQUEST_SOURCE /* the local address for a remote one that only relays lead to */
};

/* Each is the engine's function of that name. Descriptors travel beside the packet, keys and
 * records in its data, and all else in `arguments`. The answer's `id` is the result. */
enum call_kind {
    FIRST_CALL = 64,
    CALL_WELCOME = FIRST_CALL, /* takes the device's slot and its table of GIDs */
    CALL_POLL,
    CALL_CONNECTION_NEW,
    CALL_TCP_RAIL,
    CALL_SHM_RAIL,
    CALL_SHM_CAN_PULL,
    CALL_STREAM_RAIL,
    CALL_SEALED_RAIL,
    CALL_DEVICE_ATTACH,
    CALL_DEVICE_DETACH,
    CALL_DEVICE_CLOSE,
    /* From here on, the first argument is a connection's number. */
    CALL_POST,
    CALL_CONNECTION_CLOSE,
    CALL_CONNECTION_ABORT,
    CALL_CONNECTION_FREE,
    CALL_CONNECTION_STATE,
    CALL_RAIL_ATTACH,
    CALL_RAIL_PLAN,
    CALL_RAIL_STATS,
    CALL_RAIL_DETACH
};

enum { MOST_PRIVATE_BYTES = 196, MOST_MESSAGE_BYTES = 65536 };

struct host_address {
    uint8_t ip[16];
    uint32_t scope;
    uint16_t port, family;
};

/* What one end of an rdma_cm connection tells the other. */
struct host_terms {
    uint32_t qp_num;
    uint8_t responder_resources, initiator_depth, flow_control, retry_count, rnr_retry_count, srq;
    uint16_t port_space;
    uint8_t private_data[MOST_PRIVATE_BYTES];
};

struct host_packet {
    uint64_t number; /* of a request and its answer; 0 for any other packet */
    uint32_t kind;   /* of an event, rdma_cm's type */
    int32_t status;  /* an answer's errno; an event's status; for a bind, whether it is IPv6 only */
    uint64_t id, listener;
    uint8_t gid[16];
    struct host_address local, remote;
    struct host_terms terms;
    uint64_t arguments[4];
};
_Static_assert(sizeof(struct host_packet) == 336, "no padding");

/* A packet, with room for the data that may follow it. */
struct host_buffer {
    struct host_packet packet;
    uint8_t data[sizeof(struct tbr_completion) + MOST_MESSAGE_BYTES];
    size_t data_bytes;
};

#endif
