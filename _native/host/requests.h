/* What a program asks of its helper, and what that answers or reports by itself. Each is one packet
 * of this form. aiotbrdma/verbs/_setup/packets.py is the other end. Both come from one build, so
 * the format has no version. */
#ifndef TBR_REQUESTS_H
#define TBR_REQUESTS_H

#include <stdint.h>

enum request_kind {
    REQUEST_REACH, /* is answered once there is a connection to `gid` */
    REQUEST_WANT,  /* likewise, but at once */
    REQUEST_SPEED, /* the answer's `id` is the port's, in Mbit/s */
    REQUEST_FLUSH, /* is answered when what the helper has to say to peers has left */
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

enum { MOST_PRIVATE_BYTES = 196 };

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
    uint64_t number; /* of a request and its answer; 0 for an event */
    uint32_t kind;   /* of an event, rdma_cm's type */
    int32_t status;  /* an answer's errno; an event's status; for a bind, whether it is IPv6 only */
    uint64_t id, listener;
    uint8_t gid[16];
    struct host_address local, remote;
    struct host_terms terms;
};
_Static_assert(sizeof(struct host_packet) == 304, "no padding");

#endif
