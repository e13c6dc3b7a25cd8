/* A rail on a USB4STREAM device, or on anything else that reads, writes and polls. The driver has
 * no other calls. It may damage or lose frames, which the core finds and mends. */
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "os/os.h"
#include "rail.h"
#include "util/numbers.h"

struct stream_rail {
    tbr_rail rail;
    int device_fd, report_fd;
    atomic_int error;       /* once set, nothing more is written */
    atomic_bool is_copying; /* a poll would wait for the driver's mutex */
};

static struct stream_rail *stream_of(tbr_rail *rail)
{
    return (struct stream_rail *)(void *)rail;
}

static bool busy_polls(const struct stream_rail *stream)
{
    return stream->rail.fd != stream->device_fd;
}

static short poll_now(const struct stream_rail *stream)
{
    struct pollfd watch = {.fd = stream->device_fd, .events = POLLIN};
    return poll(&watch, 1, 0) > 0 ? watch.revents : 0;
}

static ssize_t fail(struct stream_rail *stream, int error)
{
    stream->error = error;
    return -error;
}

static ssize_t stream_write(tbr_rail *rail, const struct piece *pieces, unsigned count)
{
    struct stream_rail *stream = stream_of(rail);
    struct iovec parts[MAX_PIECES];
    if (stream->error)
        return -stream->error;
    for (unsigned at = 0; at < count; at++)
        parts[at] = (struct iovec){(void *)pieces[at].data, pieces[at].nbytes};
    stream->is_copying = true;
    ssize_t written = writev(stream->device_fd, parts, (int)count);
    stream->is_copying = false;
    return written >= 0 ? written : errno == EAGAIN || errno == EINTR ? 0 : fail(stream, errno);
}

static ssize_t stream_read(tbr_rail *rail, const struct space *spaces, unsigned count,
                           bool *spoiled)
{
    (void)spoiled;
    struct stream_rail *stream = stream_of(rail);
    struct iovec parts[2];
    for (unsigned at = 0; at < count; at++)
        parts[at] = (struct iovec){spaces[at].data, spaces[at].nbytes};
    stream->is_copying = true;
    ssize_t received = readv(stream->device_fd, parts, (int)count);
    stream->is_copying = false;
    if (received >= 0)
        return received ? received : fail(stream, ECONNRESET);
    int error = errno;
    if (error == EFAULT) /* the fault is the memory's, and the stream goes on */
        return -error;
    if (error == EAGAIN && busy_polls(stream))
        sched_yield();
    /* Newer drivers report a damaged frame as EIO, and drop it. A terminal means a hang-up. */
    bool goes_on =
        error == EAGAIN || error == EINTR || (error == EIO && !(poll_now(stream) & POLLHUP));
    return goes_on ? 0 : fail(stream, error);
}

static bool stream_is_readable(tbr_rail *rail)
{
    return !stream_of(rail)->is_copying && poll_now(stream_of(rail)) != 0;
}

static void stream_close(tbr_rail *rail)
{
    struct stream_rail *stream = stream_of(rail);
    if (busy_polls(stream))
        os_close(rail->fd);
    os_close(stream->device_fd);
    send(stream->report_fd, &(uint8_t){(uint8_t)stream->error}, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    os_close(stream->report_fd);
    free(stream);
}

static const struct rail_kind stream_kind = {
    .write = stream_write,
    .read = stream_read,
    .is_readable = stream_is_readable,
    .close = stream_close,
    .handicap_ns = 50 * MICROSECOND,
    .lossy = true,
    .has_one_mutex = true,
};

tbr_rail *tbr_stream_rail(int device_fd, int report_fd, unsigned ring_frames)
{
    struct stream_rail *stream = calloc(1, sizeof *stream);
    if (!stream)
        return NULL;
    stream->rail.kind = &stream_kind;
    stream->rail.ring_frames = ring_frames;
    stream->rail.fd = stream->device_fd = os_duplicate(device_fd);
    stream->report_fd = os_duplicate(report_fd);
    /* With busy_poll the driver answers every poll with an error, and only reads and writes drive
     * its rings. A descriptor that is always ready keeps the engine's threads calling. */
    if ((poll_now(stream) & (POLLERR | POLLHUP)) == POLLERR &&
        (stream->rail.fd = os_event_new()) >= 0)
        os_event_signal(stream->rail.fd);
    if (stream->rail.fd >= 0 && stream->report_fd >= 0)
        return &stream->rail;
    stream_close(&stream->rail);
    return NULL;
}
