/* The calls by which the launcher's Python sets up the engine in this process. Each is one packet
 * on a Unix socket, and is answered by one. aiotbrdma/_engine/proxy.py is the other end. Both come
 * from one build, so the format has no version. */
#ifndef TBR_CALLS_H
#define TBR_CALLS_H

#include <stddef.h>

#include "aiotbrdma_verbs.h"

enum { MOST_CALL_BYTES = 65536 };

/* Each is the function of that name. */
enum call_number {
    CALL_POST,
    CALL_POLL,
    CALL_CONNECTION_NEW,
    CALL_CONNECTION_CLOSE,
    CALL_CONNECTION_ABORT,
    CALL_CONNECTION_FREE,
    CALL_CONNECTION_STATE,
    CALL_TCP_RAIL,
    CALL_SHM_RAIL,
    CALL_SHM_CAN_PULL,
    CALL_STREAM_RAIL,
    CALL_SEALED_RAIL,
    CALL_RAIL_ATTACH,
    CALL_RAIL_PLAN,
    CALL_RAIL_STATS,
    CALL_RAIL_DETACH,
    CALL_DEVICE_ATTACH,
    CALL_DEVICE_DETACH,
    CALL_DEVICE_CLOSE
};

/* Descriptors travel beside it, keys and records in `bytes`, and all else in `arguments`. */
struct call {
    uint64_t number;
    uint64_t arguments[6];
    uint8_t bytes[MOST_CALL_BYTES];
};

struct answer {
    uint64_t result;
    uint64_t error; /* errno */
    uint8_t bytes[sizeof(struct tbr_completion) + MOST_CALL_BYTES];
};

struct callee {
    int socket;
    tbr_engine *engine;
    tbr_queue *queue;
    tbr_device *device;
    uint64_t head;
    struct call call;
    struct answer answer;
};

/* A thread's function. It answers until the launcher hangs up. */
void *calls_serve(void *callee);
bool send_with_descriptors(int socket, const void *bytes, size_t nbytes, const int fds[2]);

#endif
