/* A stand-in for USB4STREAM devices, as a FUSE file system. Files aN and bN are the two ends of
 * stream N. It is as unforgiving as each generation of the driver.
 *
 * Usage: stand_in MOUNT_POINT. Each line on standard input is "STREAM SETTING VALUE", and is
 * answered by a line of that stream's counters. It unmounts when its input ends.
 *
 * `early_writes` counts frames of any kind that were sent to an end that was not open, and
 * `lone_closes` those of them that were a CLOSE. Not counted is what an end sends before it can
 * know that its peer has gone, or a CLOSE that the driver makes unavoidable. */
#define FUSE_USE_VERSION 35
#include <dirent.h>
#include <errno.h>
#include <fuse3/fuse_lowlevel.h>
#include <poll.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

_Thread_local uint64_t seed, random_state;

enum { STREAMS = 8, FRAME_BYTES = 4096, SLOTS = 511, FIRST_INODE = 2, HELD_POLLS = 64 };
enum generation { EARLY_7_2 = 720, LINUX_7_2 = 72, LINUX_7_3 = 73, LINUX_7_4 = 74 };

struct frame {
    uint64_t due;
    uint16_t start, end;
    bool is_close, is_damaged;
    uint8_t bytes[FRAME_BYTES];
};

struct end {
    struct frame frames[SLOTS]; /* on their way to this end */
    uint64_t first, last, line_free_at;
    unsigned users;
    pid_t opener;
    bool has_paths, read_close, got_close, may_write, wants_room;
    struct fuse_pollhandle *waiter;
    uint64_t wake_at;
    fuse_req_t closing;
    uint64_t closed_at;
    uint64_t receives_until; /* its ring runs on while it is being closed */
    /* With `hold`, a large write does not end, and nor do the polls that wait for its mutex. */
    fuse_req_t held_write, held_polls[HELD_POLLS];
    size_t held_bytes;
    unsigned held_poll_count;
    bool may_close; /* its peer has gone, and could not be followed in time */
};

static struct stream {
    struct end ends[2];
    uint64_t generation, busy_poll, plugged, rate, damage, loss, close_ms, stale, hold;
    uint64_t opens, early_writes, lone_closes, most_queued, frames, damaged, lost;
} streams[STREAMS];

static const char *mount_point;

static uint64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec;
}

#define FIND(inode) \
    struct stream *stream = &streams[((inode) - FIRST_INODE) / 2]; \
    struct end *end = &stream->ends[(inode) % 2], *peer = &stream->ends[!((inode) % 2)]

static void wake(struct end *end)
{
    if (end->held_write) {
        end->wake_at = 0;
        return;
    }
    if (end->waiter) {
        fuse_lowlevel_notify_poll(end->waiter);
        fuse_pollhandle_destroy(end->waiter);
    }
    end->waiter = NULL;
    end->wake_at = 0;
}

static struct frame *arrived(struct end *end)
{
    struct frame *frame = &end->frames[end->first % SLOTS];
    return end->has_paths && end->first != end->last && frame->due <= now() ? frame : NULL;
}

static struct frame *enqueue(struct stream *stream, struct end *to, size_t nbytes)
{
    struct frame *frame = &to->frames[to->last++ % SLOTS];
    if (stream->rate)
        to->line_free_at = larger(to->line_free_at, now()) + FRAME_BYTES * SECOND / stream->rate;
    stream->most_queued = larger(stream->most_queued, to->last - to->first);
    frame->due = stream->rate ? to->line_free_at : 0;
    frame->start = frame->is_close = frame->is_damaged = 0;
    frame->end = (uint16_t)nbytes;
    return frame;
}

static void wake_reader(struct stream *stream, struct end *to)
{
    if (!stream->rate)
        wake(to);
    else if (!to->wake_at)
        to->wake_at = to->frames[to->first % SLOTS].due + 1;
}

/* ---- The file operations ---- */

static void on_lookup(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    if (parent != FUSE_ROOT_ID || strlen(name) != 2 || !strchr("ab", name[0]) || name[1] < '0' ||
        name[1] >= '0' + STREAMS) {
        fuse_reply_err(request, ENOENT);
        return;
    }
    fuse_ino_t inode = FIRST_INODE + 2 * (fuse_ino_t)(name[1] - '0') + (name[0] == 'b');
    fuse_reply_entry(
        request, &(struct fuse_entry_param){.ino = inode,
                                            .attr = {.st_ino = inode, .st_mode = S_IFREG | 0600}});
}

static void on_getattr(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file)
{
    (void)file;
    fuse_reply_attr(
        request,
        &(struct stat){.st_ino = inode,
                       .st_mode = inode == FUSE_ROOT_ID ? S_IFDIR | 0700 : S_IFREG | 0600},
        0);
}

static pid_t process_of(fuse_req_t request)
{
    char line[64];
    pid_t process = 0;
    snprintf(line, sizeof line, "/proc/%d/status", fuse_req_ctx(request)->pid);
    FILE *status = fopen(line, "r");
    while (status && fgets(line, sizeof line, status) && sscanf(line, "Tgid: %d", &process) != 1) {
    }
    if (status)
        fclose(status);
    return process;
}

static void on_open(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file)
{
    FIND(inode);
    if (!stream->plugged) {
        fuse_reply_err(request, ENXIO);
        return;
    }
    if (!end->users++) {
        end->opener = process_of(request);
        end->has_paths = true;
        end->read_close = end->got_close = false;
        end->may_write = peer->has_paths;
        end->may_close = false;
        peer->may_write = true;
        stream->opens++;
    }
    file->direct_io = file->nonseekable = true;
    fuse_reply_open(request, file);
}

static void send_close(struct stream *stream, struct end *end, struct end *peer)
{
    bool is_sent = end->has_paths && !(stream->generation == LINUX_7_4 && end->got_close);
    bool is_lone = is_sent && !peer->has_paths && now() >= peer->receives_until;
    stream->lone_closes += is_lone && !end->may_close;
    stream->early_writes += is_lone && !end->may_close;
    /* However short a test has made the wait in `close`, the driver's is half a second. */
    bool waits = stream->generation != LINUX_7_4 && !stream->busy_poll;
    end->receives_until = end->has_paths && waits ? now() + SECOND / 2 : 0;
    peer->may_close |= end->has_paths && !waits;
    if (is_sent && (peer->has_paths || (stream->stale && is_lone)) &&
        peer->last - peer->first < SLOTS) {
        enqueue(stream, peer, 0)->is_close = true;
        peer->got_close = peer->has_paths;
        wake_reader(stream, peer);
    }
    end->has_paths = false;
    end->first = end->last;
    wake(peer);
}

static bool has_another_descriptor(pid_t process, fuse_ino_t inode)
{
    char path[300], wanted[300], target[300];
    snprintf(wanted, sizeof wanted, "%s/%c%d", mount_point, inode % 2 ? 'b' : 'a',
             (int)(inode - FIRST_INODE) / 2);
    snprintf(path, sizeof path, "/proc/%d/fd", process);
    DIR *descriptors = opendir(path);
    bool found = false;
    for (struct dirent *entry; descriptors && !found && (entry = readdir(descriptors));) {
        ssize_t length = readlinkat(dirfd(descriptors), entry->d_name, target, sizeof target);
        found = length == (ssize_t)strlen(wanted) && !memcmp(target, wanted, (size_t)length);
    }
    if (descriptors)
        closedir(descriptors);
    return found;
}

/* FUSE does not make `close` wait for the release, so the opener's last flush waits instead. */
static void on_flush(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file)
{
    (void)file;
    FIND(inode);
    if (end->users > 1 || end->closing || process_of(request) != end->opener ||
        has_another_descriptor(end->opener, inode)) {
        fuse_reply_err(request, 0);
        return;
    }
    send_close(stream, end, peer);
    end->closing = request;
    end->closed_at = now() + (stream->generation == LINUX_7_4 ? 1 : stream->close_ms) * MILLISECOND;
}

static void on_release(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file)
{
    (void)file;
    FIND(inode);
    if (!--end->users && end->has_paths)
        send_close(stream, end, peer);
    fuse_reply_err(request, 0);
}

static size_t allowance(const struct stream *stream, size_t nbytes)
{
    return stream->generation == EARLY_7_2 && nbytes > FRAME_BYTES
               ? (nbytes / 2 + FRAME_BYTES - 1) / FRAME_BYTES * FRAME_BYTES
               : nbytes;
}

static bool close_is_final(const struct stream *stream)
{
    return stream->generation == LINUX_7_3 || stream->generation == LINUX_7_4;
}

static void on_read(fuse_req_t request, fuse_ino_t inode, size_t room, off_t offset,
                    struct fuse_file_info *file)
{
    (void)offset, (void)file;
    FIND(inode);
    static uint8_t bytes[MIB];
    size_t total = 0;
    struct frame *frame;
    room = smaller(allowance(stream, room), sizeof bytes);
    int error = !stream->plugged ? ENXIO : end->read_close && close_is_final(stream) ? 0 : EAGAIN;
    while (error == EAGAIN && total < room && (frame = arrived(end))) {
        if (frame->is_close || (frame->is_damaged && stream->generation == LINUX_7_4)) {
            if (total)
                break;
            error = frame->is_close ? 0 : EIO;
            end->read_close |= frame->is_close;
            end->may_write &= !frame->is_close || peer->has_paths;
        }
        size_t nbytes = error == EAGAIN ? smaller(room - total, frame->end - frame->start) : 0;
        memcpy(bytes + total, frame->bytes + frame->start, nbytes);
        total += nbytes;
        end->first += (frame->start += (uint16_t)nbytes) == frame->end || error != EAGAIN;
    }
    if (total || !error)
        fuse_reply_buf(request, (char *)bytes, total);
    else
        fuse_reply_err(request, error);
    if (peer->wants_room)
        wake(peer);
    peer->wants_room = false;
}

static void on_write(fuse_req_t request, fuse_ino_t inode, const char *bytes, size_t size,
                     off_t offset, struct fuse_file_info *file)
{
    (void)offset, (void)file;
    FIND(inode);
    int error = !stream->plugged || (stream->generation == LINUX_7_3 && end->read_close) ? ENXIO
                : stream->generation == LINUX_7_4 && end->got_close                      ? EPIPE
                : peer->last - peer->first == SLOTS                                      ? EAGAIN
                                                                                         : 0;
    if (error) {
        fuse_reply_err(request, error);
        return;
    }
    stream->early_writes += end->has_paths && !end->may_write;
    size_t total = 0;
    bool wakes = false;
    for (size = allowance(stream, size); total < size && peer->last - peer->first < SLOTS;) {
        size_t nbytes = smaller(size - total, FRAME_BYTES);
        stream->frames++;
        if (one_in(stream->loss)) {
            stream->lost++;
        } else if (end->has_paths && (peer->has_paths || stream->stale)) {
            struct frame *frame = enqueue(stream, peer, nbytes);
            memcpy(frame->bytes, bytes + total, nbytes);
            stream->damaged += frame->is_damaged = one_in(stream->damage);
            frame->bytes[below(nbytes)] ^= frame->is_damaged ? 0x20 : 0;
            wakes |= !frame->is_damaged || stream->generation == LINUX_7_4;
        }
        total += nbytes;
    }
    if (stream->hold && total > 2 * FRAME_BYTES && !end->held_write) {
        end->held_write = request;
        end->held_bytes = total;
    } else {
        fuse_reply_write(request, total);
    }
    if (wakes)
        wake_reader(stream, peer);
}

static void on_poll(fuse_req_t request, fuse_ino_t inode, struct fuse_file_info *file,
                    struct fuse_pollhandle *waiter)
{
    (void)file;
    FIND(inode);
    bool is_full = peer->last - peer->first == SLOTS;
    if (waiter && end->waiter)
        fuse_pollhandle_destroy(end->waiter);
    end->waiter = waiter ? waiter : end->waiter;
    if (end->held_write) {
        CHECK(end->held_poll_count < HELD_POLLS);
        end->held_polls[end->held_poll_count++] = request;
        return;
    }
    if (end->has_paths && end->first != end->last && !arrived(end))
        end->wake_at = end->frames[end->first % SLOTS].due + 1;
    end->wants_room |= is_full;
    unsigned events = (arrived(end) ? POLLIN : 0) | (is_full ? 0 : POLLOUT) |
                      (stream->generation == LINUX_7_4 && end->got_close ? POLLHUP : 0);
    fuse_reply_poll(request, !stream->plugged    ? POLLHUP | POLLERR
                             : stream->busy_poll ? POLLERR
                                                 : events);
}

/* ---- Commands and timers ---- */

static void let_go(struct end *end)
{
    if (!end->held_write)
        return;
    fuse_reply_write(end->held_write, end->held_bytes);
    end->held_write = NULL;
    while (end->held_poll_count)
        fuse_reply_poll(end->held_polls[--end->held_poll_count], POLLIN | POLLOUT);
    wake(end);
}

static bool obey(void)
{
    char line[128], name[16];
    unsigned number;
    uint64_t value;
    if (!fgets(line, sizeof line, stdin))
        return false;
    CHECK(sscanf(line, "%u %15s %" SCNu64, &number, name, &value) == 3 && number < STREAMS);
    struct stream *stream = &streams[number];
#define SET(setting) (!strcmp(name, #setting) && (stream->setting = value, true))
    CHECK(SET(generation) || SET(busy_poll) || SET(plugged) || SET(rate) || SET(damage) ||
          SET(loss) || SET(close_ms) || SET(stale) || SET(hold) || !strcmp(name, "count"));
    for (struct end *end = stream->ends; !stream->plugged && end < stream->ends + 2; end++) {
        end->has_paths = end->may_write = false;
        end->receives_until = 0;
        end->first = end->last;
        wake(end);
    }
    for (struct end *end = stream->ends; !stream->hold && end < stream->ends + 2; end++)
        let_go(end);
#define COUNT(counter) printf("%s=%" PRIu64 " ", #counter, stream->counter)
    COUNT(opens), COUNT(early_writes), COUNT(lone_closes), COUNT(most_queued);
    COUNT(frames), COUNT(damaged), COUNT(lost);
    printf("held=%d ", stream->ends[0].held_write || stream->ends[1].held_write);
    printf("users=%u\n", stream->ends[0].users + stream->ends[1].users);
    fflush(stdout);
    return true;
}

/* Returns how long until the next is due. */
static struct timespec run_timers(void)
{
    uint64_t time = now(), soonest = time + SECOND / 2;
    for (unsigned at = 0; at < 2 * STREAMS; at++) {
        struct end *end = &streams[at / 2].ends[at % 2];
        if (end->closing && end->closed_at <= time) {
            fuse_reply_err(end->closing, 0);
            end->closing = NULL;
        }
        if (end->wake_at && end->wake_at <= time)
            wake(end);
        soonest = smaller(soonest, smaller(end->closing ? end->closed_at : NEVER,
                                           end->wake_at ? end->wake_at : NEVER));
    }
    return (struct timespec){0, (long)(soonest - time)};
}

int main(int count, char **arguments)
{
    static const struct fuse_lowlevel_ops operations = {.lookup = on_lookup,
                                                        .getattr = on_getattr,
                                                        .open = on_open,
                                                        .flush = on_flush,
                                                        .release = on_release,
                                                        .read = on_read,
                                                        .write = on_write,
                                                        .poll = on_poll};
    CHECK(count == 2);
    mount_point = arguments[1];
    for (struct stream *stream = streams; stream < streams + STREAMS; stream++) {
        stream->generation = LINUX_7_2;
        stream->plugged = true;
        stream->close_ms = 500;
    }
    struct fuse_args options = FUSE_ARGS_INIT(1, arguments);
    struct fuse_session *session = fuse_session_new(&options, &operations, sizeof operations, NULL);
    if (!session || fuse_session_mount(session, mount_point))
        return 1;
    puts("mounted");
    fflush(stdout);
    struct pollfd watches[] = {{fuse_session_fd(session), POLLIN, 0}, {STDIN_FILENO, POLLIN, 0}};
    for (struct fuse_buf buffer = {0};;) {
        struct timespec pause = run_timers();
        ppoll(watches, 2, &pause, NULL);
        if (watches[1].revents && !obey())
            break;
        if (watches[0].revents && fuse_session_receive_buf(session, &buffer) > 0)
            fuse_session_process_buf(session, &buffer);
    }
    fuse_session_unmount(session);
    return 0;
}
