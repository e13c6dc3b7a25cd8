/* The calls by which the helper sets up the engine in this process. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "host.h"

enum { KEY_BYTES = 32 };

/* A message on the control channel, in either direction. */
struct message {
    uint64_t token;
    bool is_receive;
    uint8_t bytes[];
};

static bool post(struct host *host, tbr_connection *connection, uint64_t command, uint64_t nbytes,
                 uint64_t token)
{
    struct message *message =
        nbytes <= MOST_MESSAGE_BYTES ? malloc(sizeof *message + nbytes) : NULL;
    if (!message)
        return false;
    *message = (struct message){token, (uint8_t)command == TBR_RECEIVE};
    if (!message->is_receive)
        memcpy(message->bytes, host->buffer.data, nbytes);
    if (tbr_post(host->queue, connection, command | TBR_PROMPT << 8, message->bytes, nbytes, 0, 0,
                 0, (uintptr_t)message))
        return true;
    free(message);
    return false;
}

/* Answers with the next completion and its message, if there is one. */
static void poll_one(struct host *host)
{
    uint64_t taken = host->completions_taken;
    if (tbr_poll(host->queue, taken, NULL, TBR_POLL_WOKEN) == taken)
        return;
    struct tbr_completion completion = tbr_completions(host->queue)[taken % TBR_RING_ENTRIES];
    host->completions_taken++;
    size_t nbytes = 0;
    if (completion.status != TBR_EVENT) {
        struct message *message = (struct message *)(uintptr_t)completion.user_data;
        nbytes = message->is_receive && !completion.status ? completion.value : 0;
        memcpy(host->buffer.data + sizeof completion, message->bytes, nbytes);
        completion.user_data = message->token;
        free(message);
    }
    memcpy(host->buffer.data, &completion, sizeof completion);
    host->buffer.data_bytes = sizeof completion + nbytes;
}

static int add_connection(struct host *host, uint64_t tag, uint64_t timeout_ns)
{
    tbr_connection *connection = tbr_connection_new(host->queue, tag, timeout_ns);
    if (!connection)
        return errno;
    if (!table_insert(&host->connections, ++host->last_connection, connection)) {
        tbr_connection_free(connection);
        return ENOMEM;
    }
    host->buffer.packet.id = host->last_connection;
    return 0;
}

/* The helper makes a rail and attaches it without a pause, so there is only one at a time. */
static int keep_rail(struct host *host, tbr_rail *rail)
{
    if (!rail)
        return errno;
    if (host->new_rail)
        tbr_rail_close(host->new_rail);
    host->new_rail = rail;
    host->buffer.packet.id = 1;
    return 0;
}

static tbr_rail *take_rail(struct host *host)
{
    tbr_rail *rail = host->new_rail;
    host->new_rail = NULL;
    return rail;
}

static int attach_rail(struct host *host, tbr_connection *connection)
{
    if (!host->new_rail)
        return EBADF;
    int slot = tbr_rail_attach(connection, take_rail(host), (void *)host->buffer.data);
    if (slot < 0)
        return -slot;
    host->buffer.packet.id = (uint64_t)slot;
    return 0;
}

static int attach_device(struct host *host, uint64_t outgoing, uint64_t incoming)
{
    const uint8_t *own_gid = host->buffer.data, *gid = own_gid + TBR_GID_BYTES;
    tbr_connection *ends[] = {table_find(&host->connections, outgoing),
                              table_find(&host->connections, incoming)};
    if (!ends[0] || !ends[1])
        return EBADF;
    host->buffer.packet.id =
        (uint64_t)tbr_device_attach(host->device, own_gid, gid, ends[0], ends[1]);
    return 0;
}

/* Returns 0 or an errno. */
static int call_engine(struct host *host, const int fds[2])
{
    struct host_buffer *buffer = &host->buffer;
    const uint64_t *arguments = buffer->packet.arguments;
    switch (buffer->packet.kind) {
    case CALL_WELCOME:
        tbr_device_take_slot(host->device, (uint32_t)arguments[0]);
        host->gid_count = (uint32_t)arguments[1];
        memcpy(host->gids, buffer->data, sizeof host->gids);
        break;
    case CALL_POLL:
        poll_one(host);
        break;
    case CALL_CONNECTION_NEW:
        return add_connection(host, arguments[1], arguments[2]);
    case CALL_TCP_RAIL:
        return keep_rail(host, tbr_tcp_rail(fds[0]));
    case CALL_SHM_RAIL:
        return keep_rail(host, tbr_shm_rail(fds[0], fds[1], arguments[0], (int)arguments[1]));
    case CALL_SHM_CAN_PULL:
        buffer->packet.id = tbr_shm_can_pull((int)arguments[0]);
        break;
    case CALL_STREAM_RAIL:
        return keep_rail(host, tbr_stream_rail(fds[0], fds[1], (unsigned)arguments[0]));
    case CALL_SEALED_RAIL:
        if (!host->new_rail)
            return EBADF;
        return keep_rail(host,
                         tbr_sealed_rail(take_rail(host), buffer->data, buffer->data + KEY_BYTES));
    case CALL_DEVICE_ATTACH:
        return attach_device(host, arguments[1], arguments[2]);
    case CALL_DEVICE_DETACH:
        tbr_device_detach(host->device, buffer->data);
        break;
    case CALL_DEVICE_CLOSE:
        tbr_device_close(host->device);
        break;
    }
    return 0;
}

/* Returns 0 or an errno. */
static int call_connection(struct host *host)
{
    struct host_buffer *buffer = &host->buffer;
    const uint64_t *arguments = buffer->packet.arguments;
    tbr_connection *connection = table_find(&host->connections, arguments[0]);
    if (!connection)
        return EBADF;
    switch (buffer->packet.kind) {
    case CALL_POST:
        buffer->packet.id = post(host, connection, arguments[1], arguments[2], arguments[3]);
        break;
    case CALL_CONNECTION_CLOSE:
        tbr_connection_close(connection);
        break;
    case CALL_CONNECTION_ABORT:
        tbr_connection_abort(connection, (int)arguments[1]);
        break;
    case CALL_CONNECTION_FREE:
        tbr_connection_free(table_remove(&host->connections, arguments[0]));
        break;
    case CALL_CONNECTION_STATE:
        tbr_connection_state(connection, (void *)buffer->data);
        buffer->data_bytes = sizeof(struct tbr_connection_state);
        break;
    case CALL_RAIL_ATTACH:
        return attach_rail(host, connection);
    case CALL_RAIL_PLAN:
        tbr_rail_plan(connection, (int)arguments[1], arguments[2], arguments[3]);
        break;
    case CALL_RAIL_STATS:
        tbr_rail_stats(connection, (int)arguments[1], (void *)buffer->data);
        buffer->data_bytes = sizeof(struct tbr_rail_stats);
        break;
    case CALL_RAIL_DETACH:
        tbr_rail_detach(connection, (int)arguments[1], arguments[2]);
        break;
    }
    return 0;
}

void calls_answer(struct host *host, const int fds[2])
{
    struct host_packet *packet = &host->buffer.packet;
    host->buffer.data_bytes = 0;
    packet->status = packet->kind < CALL_POST ? call_engine(host, fds) : call_connection(host);
}
