/* The calls by which the launcher's Python sets up the engine in this process. Each is one packet
 * on a Unix socket, and is answered by one. aiotbrdma/_engine/proxy.py is the other end. Both come
 * from one build, so the format has no version. */
#ifndef TBR_CALLS_H
#define TBR_CALLS_H

#include <stddef.h>

#include "aiotbrdma_verbs.h"

enum { MOST_CALL_BYTES = 65536 };

struct call {
    char name[24];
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
