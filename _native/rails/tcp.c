/* A rail on a connected stream socket. */
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "os/os.h"
#include "rail.h"
#include "util/numbers.h"

static ssize_t outcome(ssize_t count)
{
    return count >= 0 ? count : errno == EAGAIN || errno == EINTR ? 0 : -errno;
}

static ssize_t tcp_write(tbr_rail *rail, const struct piece *pieces, unsigned count)
{
    const int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
    if (count == 1 && !pieces->runs)
        return outcome(send(rail->fd, pieces->data, pieces->nbytes, flags));
    struct iovec parts[MAX_RUNS];
    size_t used = 0;
    for (unsigned at = 0; at < count; at++) {
        struct space space = space_of_piece(&pieces[at]);
        used += space_runs(&space, 0, &space.nbytes, parts + used, MAX_RUNS - used);
    }
    return outcome(
        sendmsg(rail->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = used}, flags));
}

static ssize_t tcp_read(tbr_rail *rail, const struct space *spaces, unsigned count, bool *spoiled)
{
    (void)spoiled;
    ssize_t received;
    if (!spaces->data) {
        uint8_t sink[64 * KIB];
        received = recv(rail->fd, sink, smaller(spaces->nbytes, sizeof sink), MSG_DONTWAIT);
    } else if (count == 1) {
        received = recv(rail->fd, spaces->data, spaces->nbytes, MSG_DONTWAIT);
    } else {
        struct iovec runs[MAX_RUNS];
        size_t nbytes = spaces->nbytes, used = space_runs(spaces, 0, &nbytes, runs, MAX_RUNS - 1);
        if (nbytes == spaces->nbytes)
            runs[used++] = (struct iovec){spaces[1].data, spaces[1].nbytes};
        received =
            recvmsg(rail->fd, &(struct msghdr){.msg_iov = runs, .msg_iovlen = used}, MSG_DONTWAIT);
    }
    return received ? outcome(received) : -ECONNRESET;
}

static bool tcp_is_readable(tbr_rail *rail)
{
    return poll(&(struct pollfd){.fd = rail->fd, .events = POLLIN}, 1, 0) > 0;
}

static void tcp_close(tbr_rail *rail)
{
    os_close(rail->fd);
    free(rail);
}

static const struct rail_kind tcp_kind = {
    .write = tcp_write,
    .read = tcp_read,
    .is_readable = tcp_is_readable,
    .close = tcp_close,
    .is_socket = true,
    .handicap_ns = 100 * MICROSECOND,
    .least_row_bytes = NARROW_ROW,
};

tbr_rail *tbr_tcp_rail(int socket_fd)
{
    tbr_rail *rail = malloc(sizeof *rail);
    if (!rail)
        return NULL;
    *rail = (tbr_rail){.kind = &tcp_kind, .fd = os_duplicate(socket_fd)};
    if (rail->fd >= 0)
        return rail;
    free(rail);
    return NULL;
}
