/* Moving one tunnel's bytes, in chunks. docs/protocol.md has the messages. */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "pump.h"
#include "util/numbers.h"

#define KEPT_CHUNKS 32
#define BULK_RECEIVES 4
#define BULK_BYTES (16 * KIB)
/* A tunnel with fewer chunks than this does not wait for the answers to its sends. */
#define FEW_CHUNKS 4

/* The last byte of each message. */
enum mark { DATA, END, LAST };
#define DATA_BYTES (TBR_CHUNK_BYTES - 1)

/* ---- Chunks ---- */

/* The fewer spares are left, the fewer one direction may have. So those that stall cannot take
 * all. */
static bool may_take_chunk(const tbr_tunnel *tunnel, unsigned held)
{
    unsigned left = tunnel->pump->spare_chunks - tunnel->pump->spares_in_use;
    return held < smaller(1 + left / 8, TBR_MOST_CHUNKS);
}

/* The channel is left in an unknown state, so its connection cannot go on. */
static void fail(tbr_tunnel *tunnel, int status)
{
    tbr_connection_abort(tunnel->connection, status);
    tunnel->is_lost = true;
    tunnel_schedule(tunnel);
}

static struct chunk *chunk_take(tbr_tunnel *tunnel, unsigned *owner)
{
    tbr_pump *pump = tunnel->pump;
    struct chunk *chunk = LIST_FIRST(&pump->free_chunks, struct chunk, node);
    if (chunk) {
        list_remove(&chunk->node);
        pump->free_count--;
    } else if (!(chunk = aligned_alloc(_Alignof(struct chunk), sizeof *chunk + TBR_CHUNK_BYTES))) {
        fail(tunnel, TBR_NO_MEMORY);
        return NULL;
    }
    *chunk = (struct chunk){.tunnel = tunnel, .owner = owner};
    list_init(&chunk->node);
    if ((*owner)++)
        pump->spares_in_use++;
    return chunk;
}

static void chunk_give_back(struct chunk *chunk)
{
    tbr_pump *pump = chunk->tunnel->pump;
    if (--*chunk->owner)
        pump->spares_in_use--;
    list_remove(&chunk->node);
    if (pump->free_count == KEPT_CHUNKS) {
        free(chunk);
        return;
    }
    /* At the front, since it is still in the cache. */
    list_append(pump->free_chunks.next, &chunk->node);
    pump->free_count++;
}

static uint64_t post(struct chunk *chunk, uint64_t command, size_t nbytes)
{
    tbr_tunnel *tunnel = chunk->tunnel;
    command |= TBR_PROMPT << 8 | (uint64_t)tunnel->channel << 16;
    uint64_t operation = tbr_post(tunnel->pump->queue, tunnel->connection, command, chunk->data,
                                  nbytes, 0, 0, 0, (uintptr_t)chunk);
    if (operation) {
        tunnel->operations++;
    } else {
        chunk_give_back(chunk);
        fail(tunnel, TBR_NO_MEMORY);
    }
    return operation;
}

/* ---- The socket ---- */

/* Until the peer's end of stream has been passed on, closing is an error for the program. That
 * holds also if this process is killed. */
static void reset_on_close(int fd, bool resets)
{
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = resets},
               sizeof(struct linger));
}

static void close_socket(tbr_tunnel *tunnel)
{
    if (tunnel->fd >= 0) {
        os_unwatch(tunnel->pump->poller, tunnel->fd);
        os_close(tunnel->fd);
    }
    tunnel->fd = -1;
    tunnel->is_broken = tunnel->has_read_end = true;
}

/* A reset would drop what the socket has not yet sent. It is writable once there is none. */
static bool has_sent_everything(int fd)
{
    setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){1}, sizeof(int));
    return poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, 0) == 1;
}

/* ---- From the socket to the channel ---- */

static void send_chunk(struct chunk *chunk, size_t nbytes, enum mark mark)
{
    const tbr_tunnel *tunnel = chunk->tunnel;
    bool delays_ack = mark == DATA && nbytes < BULK_BYTES && tunnel->chunks_out < FEW_CHUNKS &&
                      may_take_chunk(tunnel, tunnel->chunks_out);
    chunk->data[nbytes] = (uint8_t)mark;
    post(chunk, TBR_SEND | (delays_ack ? TBR_DELAYED_ACK << 8 : 0), nbytes + 1);
}

/* What the peer cannot take is read all the same, so that a program that writes before it reads
 * comes to the error. */
static void read_into(struct chunk *chunk)
{
    tbr_tunnel *tunnel = chunk->tunnel;
    unsigned quiet_drains = tunnel->quiet_drains;
    ssize_t count = recv(tunnel->fd, chunk->data, DATA_BYTES, MSG_DONTWAIT);
    bool is_empty = count < 0 && errno == EAGAIN;
    tunnel->may_read = count == DATA_BYTES;
    if (count > 0 && quiet_drains)
        tunnel->quiet_drains = 0;
    if (count <= 0 && !is_empty) {
        tunnel->has_read_end = true;
        tunnel->is_broken |= count < 0;
    }
    /* A `send` that has taken the error leaves an end of stream in its place. */
    bool is_orderly_end = !count && !tunnel->was_reset;
    if (!tunnel->peer_takes_no_more && (count > 0 || is_orderly_end))
        send_chunk(chunk, (size_t)count, count ? DATA : END);
    else
        chunk_give_back(chunk);
    if (is_empty && quiet_drains > 1)
        tunnel->peer_takes_no_more = true;
}

static bool wants_to_read(const tbr_tunnel *tunnel)
{
    return !tunnel->has_read_end && may_take_chunk(tunnel, tunnel->chunks_out);
}

static void run_outward(tbr_tunnel *tunnel)
{
    for (unsigned turn = 0; turn < TBR_MOST_CHUNKS && tunnel->may_read && wants_to_read(tunnel);
         turn++) {
        struct chunk *chunk = chunk_take(tunnel, &tunnel->chunks_out);
        if (!chunk)
            return;
        read_into(chunk);
    }
}

/* ---- From the channel to the socket ---- */

/* Returns false if the chunk must wait. */
static bool write_chunk(tbr_tunnel *tunnel, struct chunk *chunk)
{
    while (!tunnel->is_broken && chunk->written < chunk->nbytes) {
        if (!tunnel->may_write)
            return false;
        ssize_t count = send(tunnel->fd, chunk->data + chunk->written,
                             chunk->nbytes - chunk->written, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (count >= 0) {
            chunk->written += (size_t)count;
        } else if (errno == EAGAIN) {
            tunnel->may_write = false;
        } else {
            tunnel->is_broken = true;
            tunnel->was_reset = errno != EPIPE;
        }
    }
    return true;
}

/* In bulk further receives wait, so that the next messages land in place too. */
static bool wants_to_receive(const tbr_tunnel *tunnel)
{
    unsigned wanted = tunnel->is_bulk && !tunnel->has_sent_last ? BULK_RECEIVES : 1;
    return !tunnel->has_received_last && !tunnel->is_lost && tunnel->receives < wanted &&
           may_take_chunk(tunnel, tunnel->chunks_in);
}

static void run_inward(tbr_tunnel *tunnel)
{
    struct chunk *chunk;
    while ((chunk = LIST_FIRST(&tunnel->filled, struct chunk, node)) && write_chunk(tunnel, chunk))
        chunk_give_back(chunk);
    if (!chunk && tunnel->has_received_end && !tunnel->has_written_end && !tunnel->is_broken) {
        tunnel->has_written_end = true;
        reset_on_close(tunnel->fd, false);
        shutdown(tunnel->fd, SHUT_WR);
    }
    while (wants_to_receive(tunnel) && (chunk = chunk_take(tunnel, &tunnel->chunks_in))) {
        uint64_t receive = post(chunk, TBR_RECEIVE, TBR_CHUNK_BYTES);
        if (receive) {
            chunk->receive = receive;
            list_append(&tunnel->receiving, &chunk->node);
            tunnel->receives++;
        }
    }
}

/* A receive that stayed would take the first message of the channel's next tunnel. */
static void cancel_receives(tbr_tunnel *tunnel, unsigned kept)
{
    struct list *node = tunnel->receiving.previous;
    for (unsigned count = tunnel->receives; count > kept; count--, node = node->previous)
        tbr_cancel(CONTAINER_OF(node, struct chunk, node)->receive);
}

static void note_received(struct chunk *chunk, const struct tbr_completion *completion)
{
    tbr_tunnel *tunnel = chunk->tunnel;
    list_remove(&chunk->node);
    chunk->receive = 0;
    tunnel->receives--;
    int mark = !completion->status && completion->value ? chunk->data[completion->value - 1] : -1;
    if (mark == DATA && !tunnel->has_received_end && !tunnel->has_received_last) {
        chunk->nbytes = completion->value - 1;
        tunnel->is_bulk = chunk->nbytes >= BULK_BYTES;
        list_append(&tunnel->filled, &chunk->node);
        return;
    }
    chunk_give_back(chunk);
    if (mark == END) {
        tunnel->has_received_end = true;
    } else if (mark == LAST || completion->status >= TBR_CLOSED) {
        tunnel->has_received_last = tunnel->peer_takes_no_more = true;
        tunnel->is_lost |= completion->status > TBR_CLOSED && !tunnel->has_received_end;
        cancel_receives(tunnel, 0);
    } else if (completion->status != TBR_CANCELLED) {
        fail(tunnel, TBR_PEER_FAULTY);
    }
}

/* ---- Events ---- */

void tunnel_start(tbr_tunnel *tunnel)
{
    reset_on_close(tunnel->fd, true);
    setsockopt(tunnel->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    if (!os_watch(tunnel->pump->poller, tunnel->fd, (uintptr_t)tunnel))
        close_socket(tunnel);
    tunnel_note_ready(tunnel);
}

void tunnel_schedule(tbr_tunnel *tunnel)
{
    list_append_once(&tunnel->pump->due, &tunnel->due_node);
}

void tunnel_note_ready(tbr_tunnel *tunnel)
{
    tunnel->may_read = tunnel->may_write = true;
    tunnel->armed = OS_NOTHING;
    tunnel_schedule(tunnel);
}

void tunnel_note_completion(const struct tbr_completion *completion)
{
    struct chunk *chunk = (struct chunk *)(uintptr_t)completion->user_data;
    tbr_tunnel *tunnel = chunk->tunnel;
    tunnel->operations--;
    tunnel_schedule(tunnel);
    if (chunk->receive) {
        note_received(chunk, completion);
        return;
    }
    tunnel->peer_takes_no_more |= completion->status != TBR_OK;
    tunnel->is_lost |= completion->status > TBR_CLOSED;
    chunk_give_back(chunk);
}

/* Whether nothing more will come for the socket, and it has been given all that did. */
static bool is_served(const tbr_tunnel *tunnel)
{
    return tunnel->has_received_last && list_empty(&tunnel->filled);
}

static bool is_socket_done(const tbr_tunnel *tunnel)
{
    if (tunnel->is_lost || tunnel->pump->is_stopping)
        return true;
    if (tunnel->has_read_end && (tunnel->has_written_end || tunnel->is_broken))
        return true;
    return is_served(tunnel) &&
           (tunnel->has_written_end || tunnel->is_broken || has_sent_everything(tunnel->fd));
}

static void send_last(tbr_tunnel *tunnel)
{
    struct chunk *chunk;
    if (tunnel->has_sent_last || !may_take_chunk(tunnel, tunnel->chunks_out))
        return;
    tunnel->has_sent_last = true;
    cancel_receives(tunnel, 1);
    if ((chunk = chunk_take(tunnel, &tunnel->chunks_out)))
        send_chunk(chunk, 0, LAST);
}

static void arm(tbr_tunnel *tunnel)
{
    unsigned wanted = wants_to_read(tunnel) ? OS_READABLE : OS_NOTHING;
    if (!list_empty(&tunnel->filled) || is_served(tunnel))
        wanted |= OS_WRITABLE;
    if (wanted & ~tunnel->armed)
        os_arm(tunnel->pump->poller, tunnel->fd, (uintptr_t)tunnel, tunnel->armed = wanted);
}

bool tunnel_run(tbr_tunnel *tunnel)
{
    run_outward(tunnel);
    run_inward(tunnel);
    if (tunnel->has_read_end || tunnel->peer_takes_no_more)
        tunnel->is_drained = true;
    if (tunnel->fd < 0) {
        send_last(tunnel);
        return tunnel->operations || !tunnel->has_sent_last;
    }
    if (is_socket_done(tunnel)) {
        close_socket(tunnel);
        tunnel_schedule(tunnel);
    } else {
        arm(tunnel);
    }
    return true;
}
