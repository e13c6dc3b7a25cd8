#include "calls.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* A message on the control channel, in either direction. */
struct errand {
    uint64_t token;
    bool is_receive;
    uint8_t bytes[];
};

union descriptors {
    struct cmsghdr header;
    char space[CMSG_SPACE(2 * sizeof(int))];
};

bool send_with_descriptors(int socket, const void *bytes, size_t nbytes, const int fds[2])
{
    union descriptors control = {.header = {CMSG_LEN(2 * sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), fds, 2 * sizeof(int));
    struct msghdr message = {.msg_iov = &(struct iovec){(void *)bytes, nbytes},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    return sendmsg(socket, &message, MSG_NOSIGNAL) >= 0;
}

static bool receive(struct callee *callee, int fds[2])
{
    union descriptors control;
    struct msghdr message = {.msg_iov = &(struct iovec){&callee->call, sizeof callee->call},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = sizeof control};
    ssize_t count;
    while ((count = recvmsg(callee->socket, &message, MSG_CMSG_CLOEXEC)) < 0 && errno == EINTR) {
    }
    struct cmsghdr *header = count > 0 ? CMSG_FIRSTHDR(&message) : NULL;
    fds[0] = fds[1] = -1;
    if (header)
        memcpy(fds, CMSG_DATA(header), header->cmsg_len - CMSG_LEN(0));
    return count >= (ssize_t)offsetof(struct call, bytes);
}

static uint64_t post(struct callee *callee, tbr_connection *connection, uint64_t command,
                     uint64_t nbytes, uint64_t token)
{
    struct errand *errand = nbytes <= MOST_CALL_BYTES ? malloc(sizeof *errand + nbytes) : NULL;
    if (!errand)
        return 0;
    *errand = (struct errand){token, (uint8_t)command == TBR_RECEIVE};
    if (!errand->is_receive)
        memcpy(errand->bytes, callee->call.bytes, nbytes);
    uint64_t operation = tbr_post(callee->queue, connection, command | TBR_PROMPT << 8,
                                  errand->bytes, nbytes, 0, 0, 0, (uintptr_t)errand);
    if (!operation)
        free(errand);
    return operation;
}

/* One completion, and its message. Returns their size. */
static size_t poll_one(struct callee *callee)
{
    if (tbr_poll(callee->queue, callee->head, NULL, TBR_POLL_WOKEN) == callee->head)
        return 0;
    struct tbr_completion completion =
        tbr_completions(callee->queue)[callee->head++ % TBR_RING_ENTRIES];
    size_t nbytes = 0;
    if (completion.status != TBR_NEWS) {
        struct errand *errand = (struct errand *)(uintptr_t)completion.user_data;
        nbytes = errand->is_receive && !completion.status ? completion.value : 0;
        memcpy(callee->answer.bytes + sizeof completion, errand->bytes, nbytes);
        completion.user_data = errand->token;
        free(errand);
    }
    memcpy(callee->answer.bytes, &completion, sizeof completion);
    return sizeof completion + nbytes;
}

/* Returns the function's result. Sets `nbytes` if the answer has bytes. */
static uint64_t carry_out(struct callee *callee, const int fds[2], size_t *nbytes)
{
    const uint64_t *a = callee->call.arguments;
    void *given = callee->call.bytes, *returned = callee->answer.bytes;
    void *first = (void *)(uintptr_t)a[0], *second = (void *)(uintptr_t)a[1];
    switch (callee->call.number) {
    case CALL_POST:
        return post(callee, first, a[1], a[2], a[3]);
    case CALL_POLL:
        *nbytes = poll_one(callee);
        break;
    case CALL_CONNECTION_NEW:
        return (uintptr_t)tbr_connection_new(callee->queue, a[1], a[2]);
    case CALL_CONNECTION_CLOSE:
        tbr_connection_close(first);
        break;
    case CALL_CONNECTION_ABORT:
        tbr_connection_abort(first, (int)a[1]);
        break;
    case CALL_CONNECTION_FREE:
        tbr_connection_free(first);
        break;
    case CALL_CONNECTION_STATE:
        tbr_connection_state(first, returned);
        *nbytes = sizeof(struct tbr_connection_state);
        break;
    case CALL_TCP_RAIL:
        return (uintptr_t)tbr_tcp_rail(fds[0]);
    case CALL_SHM_RAIL:
        return (uintptr_t)tbr_shm_rail(fds[0], fds[1], a[0], (int)a[1]);
    case CALL_SHM_CAN_PULL:
        return tbr_shm_can_pull((int)a[0]);
    case CALL_STREAM_RAIL:
        return (uintptr_t)tbr_stream_rail(fds[0], fds[1], (unsigned)(uintptr_t)first);
    case CALL_SEALED_RAIL:
        return (uintptr_t)tbr_sealed_rail(first, given, callee->call.bytes + 32);
    case CALL_RAIL_ATTACH:
        return (uint64_t)(int64_t)tbr_rail_attach(first, second, given);
    case CALL_RAIL_PLAN:
        tbr_rail_plan(first, (int)a[1], a[2], a[3]);
        break;
    case CALL_RAIL_STATS:
        tbr_rail_stats(first, (int)a[1], returned);
        *nbytes = sizeof(struct tbr_rail_stats);
        break;
    case CALL_RAIL_DETACH:
        tbr_rail_detach(first, (int)a[1], a[2]);
        break;
    case CALL_DEVICE_ATTACH:
        return (uint64_t)tbr_device_attach(callee->device, given,
                                           callee->call.bytes + TBR_GID_BYTES, second,
                                           (void *)(uintptr_t)a[2]);
    case CALL_DEVICE_DETACH:
        tbr_device_detach(callee->device, given);
        break;
    case CALL_DEVICE_CLOSE:
        tbr_device_close(callee->device);
        break;
    }
    return 0;
}

void *calls_serve(void *argument)
{
    struct callee *callee = argument;
    for (int fds[2]; receive(callee, fds);) {
        size_t nbytes = 0;
        callee->answer.result = carry_out(callee, fds, &nbytes);
        callee->answer.error = (uint64_t)errno;
        for (int at = 0; at < 2; at++)
            if (fds[at] >= 0)
                close(fds[at]);
        send(callee->socket, &callee->answer, offsetof(struct answer, bytes) + nbytes,
             MSG_NOSIGNAL);
    }
    return NULL;
}
