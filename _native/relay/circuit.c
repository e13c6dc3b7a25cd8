/* Moving one circuit's bytes, in chunks. */
#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "forwarder.h"
#include "util/numbers.h"

#define KEPT_CHUNKS 64
#define BULK_BYTES (16 * KIB)
/* A flow with fewer chunks than this does not wait for the answers to its sends. */
#define FEW_CHUNKS 4

static bool is_channel(const struct leg *leg)
{
    return leg->place.connection;
}

/* ---- Chunks ---- */

/* The fewer spares are left, the fewer one flow may have. So flows that stall cannot take all. */
static bool may_take_chunk(const struct flow *flow)
{
    const tbr_forwarder *forwarder = flow->circuit->forwarder;
    unsigned left = forwarder->spare_chunks - forwarder->spares_in_use;
    return flow->chunks < smaller(1 + left / 8, TBR_MOST_CHUNKS);
}

static struct chunk *chunk_take(struct flow *flow)
{
    tbr_forwarder *forwarder = flow->circuit->forwarder;
    struct chunk *chunk = LIST_FIRST(&forwarder->free_chunks, struct chunk, node);
    if (chunk) {
        list_remove(&chunk->node);
        forwarder->free_count--;
    } else if (!(chunk = aligned_alloc(_Alignof(struct chunk), sizeof *chunk + TBR_CHUNK_BYTES))) {
        return NULL;
    }
    *chunk = (struct chunk){.flow = flow};
    list_init(&chunk->node);
    forwarder->spares_in_use += flow->chunks++ > 0;
    return chunk;
}

static void chunk_give_back(struct chunk *chunk)
{
    tbr_forwarder *forwarder = chunk->flow->circuit->forwarder;
    forwarder->spares_in_use -= --chunk->flow->chunks > 0;
    list_remove(&chunk->node);
    if (forwarder->free_count == KEPT_CHUNKS) {
        free(chunk);
        return;
    }
    /* At the front, since it is still in the cache. */
    list_append(forwarder->free_chunks.next, &chunk->node);
    forwarder->free_count++;
}

/* ---- Legs ---- */

static void close_socket(struct circuit *circuit, struct leg *leg)
{
    if (leg->place.socket_fd >= 0) {
        os_unwatch(circuit->forwarder->poller, leg->place.socket_fd);
        os_close(leg->place.socket_fd);
    }
    leg->place.socket_fd = -1;
    leg->is_broken = true;
}

/* The channel is left in an unknown state, so its connection cannot go on. */
static void fail_leg(struct leg *leg, int status)
{
    if (is_channel(leg))
        tbr_connection_abort(leg->place.connection, status);
    leg->is_broken = true;
}

static uint64_t post(struct chunk *chunk, struct leg *leg, uint64_t command, size_t nbytes)
{
    struct circuit *circuit = chunk->flow->circuit;
    command |= TBR_PROMPT << 8 | (uint64_t)leg->place.channel << 16;
    uint64_t operation = tbr_post(circuit->forwarder->queue, leg->place.connection, command,
                                  chunk->data, nbytes, 0, 0, 0, (uintptr_t)chunk);
    circuit->operations += operation != 0;
    if (!operation)
        fail_leg(leg, TBR_NO_MEMORY);
    return operation;
}

/* ---- To the target ---- */

/* Returns false if the chunk must wait. */
static bool write_chunk(struct leg *target, struct chunk *chunk)
{
    while (!target->is_broken && chunk->written < chunk->nbytes) {
        if (!target->may_write)
            return false;
        ssize_t count = send(target->place.socket_fd, chunk->data + chunk->written,
                             chunk->nbytes - chunk->written, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (count >= 0)
            chunk->written += (size_t)count;
        else if (errno == EAGAIN)
            target->may_write = false;
        else
            target->is_broken = true;
    }
    return true;
}

static void pass_on(struct flow *flow)
{
    struct leg *target = flow->target;
    for (struct chunk *chunk; (chunk = LIST_FIRST(&flow->filled, struct chunk, node));) {
        if (is_channel(target) && !target->is_broken) {
            bool is_patient =
                chunk->nbytes < BULK_BYTES && flow->chunks < FEW_CHUNKS && may_take_chunk(flow);
            list_remove(&chunk->node);
            if (post(chunk, target, TBR_SEND | (is_patient ? TBR_PATIENT << 8 : 0), chunk->nbytes))
                continue;
        } else if (!write_chunk(target, chunk)) {
            return;
        }
        chunk_give_back(chunk);
    }
}

/* A socket is closed both ways, since a program that is stopped would never close its half. */
static void tell_end(struct flow *flow)
{
    if (!flow->source_has_ended || flow->has_told_end || !list_empty(&flow->filled))
        return;
    flow->has_told_end = true;
    if (!is_channel(flow->target)) {
        close_socket(flow->circuit, flow->target);
        circuit_schedule(flow->circuit);
    } else if (!flow->target->is_broken) {
        post(flow->end, flow->target, TBR_SEND, 0);
    }
}

/* ---- From the source ---- */

/* A receive that stayed would take the first message of the channel's next circuit. */
static void end_source(struct flow *flow)
{
    if (flow->source_has_ended)
        return;
    flow->source_has_ended = true;
    for (struct list *node = flow->receiving.next; node != &flow->receiving; node = node->next)
        tbr_cancel(CONTAINER_OF(node, struct chunk, node)->receive);
}

static void read_into(struct chunk *chunk)
{
    struct flow *flow = chunk->flow;
    ssize_t count = recv(flow->source->place.socket_fd, chunk->data, TBR_CHUNK_BYTES, MSG_DONTWAIT);
    flow->source->may_read = count == TBR_CHUNK_BYTES;
    if (count > 0) {
        chunk->nbytes = (size_t)count;
        list_append(&flow->filled, &chunk->node);
        return;
    }
    if (!count || errno != EAGAIN)
        end_source(flow);
    chunk_give_back(chunk);
}

static void receive_into(struct chunk *chunk)
{
    struct flow *flow = chunk->flow;
    if ((chunk->receive = post(chunk, flow->source, TBR_RECEIVE, TBR_CHUNK_BYTES))) {
        list_append(&flow->receiving, &chunk->node);
        flow->receives++;
    } else {
        chunk_give_back(chunk);
        end_source(flow);
    }
}

/* In bulk a second receive waits, so that the next message lands in place too. */
static bool wants_chunk(const struct flow *flow)
{
    if (flow->source_has_ended || !may_take_chunk(flow))
        return false;
    return is_channel(flow->source) ? flow->receives < 1u + flow->is_bulk : flow->source->may_read;
}

static void flow_run(struct flow *flow)
{
    if (!is_channel(flow->source) && flow->source->place.socket_fd < 0)
        end_source(flow);
    pass_on(flow);
    for (unsigned turns = TBR_MOST_CHUNKS; turns && wants_chunk(flow); turns--) {
        struct chunk *chunk = chunk_take(flow);
        if (!chunk) {
            fail_leg(flow->source, TBR_NO_MEMORY);
            end_source(flow);
        } else if (is_channel(flow->source)) {
            receive_into(chunk);
        } else {
            read_into(chunk);
            pass_on(flow);
        }
    }
    tell_end(flow);
}

/* ---- Events ---- */

void circuit_schedule(struct circuit *circuit)
{
    list_append_once(&circuit->forwarder->due, &circuit->due_node);
}

void circuit_note_ready(uint64_t token)
{
    struct flow *flow = (struct flow *)(uintptr_t)token;
    flow->source->may_read = flow->source->may_write = true;
    flow->source->armed = OS_NOTHING;
    circuit_schedule(flow->circuit);
}

static void note_received(struct chunk *chunk, const struct tbr_completion *completion)
{
    struct flow *flow = chunk->flow;
    list_remove(&chunk->node);
    chunk->receive = 0;
    flow->receives--;
    if (!completion->status && completion->value && !flow->source_has_ended) {
        chunk->nbytes = completion->value;
        flow->is_bulk = chunk->nbytes >= BULK_BYTES;
        list_append(&flow->filled, &chunk->node);
        return;
    }
    if (completion->status == TBR_TOO_BIG)
        fail_leg(flow->source, TBR_PEER_FAULTY);
    chunk_give_back(chunk);
    end_source(flow);
}

void circuit_note_completion(const struct tbr_completion *completion)
{
    struct chunk *chunk = (struct chunk *)(uintptr_t)completion->user_data;
    struct flow *flow = chunk->flow;
    flow->circuit->operations--;
    circuit_schedule(flow->circuit);
    if (chunk->receive) {
        note_received(chunk, completion);
        return;
    }
    flow->target->is_broken |= completion->status != TBR_OK;
    if (chunk != flow->end)
        chunk_give_back(chunk);
}

void circuit_break(struct circuit *circuit)
{
    for (int side = 0; side < 2; side++) {
        close_socket(circuit, &circuit->legs[side]);
        end_source(&circuit->flows[side]);
    }
    circuit_schedule(circuit);
}

static void arm_source(struct flow *flow, const struct flow *back)
{
    struct leg *leg = flow->source;
    bool reads = !flow->source_has_ended && may_take_chunk(flow);
    unsigned wanted = (reads ? OS_READABLE : 0u) | (list_empty(&back->filled) ? 0u : OS_WRITABLE);
    if (leg->place.socket_fd >= 0 && wanted & ~leg->armed)
        os_arm(flow->circuit->forwarder->poller, leg->place.socket_fd, (uintptr_t)flow,
               leg->armed = wanted);
}

bool circuit_run(struct circuit *circuit)
{
    struct flow *flows = circuit->flows;
    for (int side = 0; side < 2; side++)
        flow_run(&flows[side]);
    for (int side = 0; side < 2; side++)
        arm_source(&flows[side], &flows[!side]);
    return circuit->operations || !flows[0].has_told_end || !flows[1].has_told_end;
}

/* ---- Beginning and end ---- */

static bool adopt_leg(struct flow *flow, const struct tbr_leg *given)
{
    struct tbr_leg *place = &flow->source->place;
    if (!(flow->end = aligned_alloc(_Alignof(struct chunk), sizeof *flow->end)))
        return false;
    *flow->end = (struct chunk){.flow = flow};
    flow->source->is_broken = !given->connection && given->socket_fd < 0;
    if (given->connection || given->socket_fd < 0)
        return true;
    return (place->socket_fd = os_duplicate(given->socket_fd)) >= 0;
}

struct circuit *circuit_new(tbr_forwarder *forwarder, uint64_t tag, const struct tbr_leg *legs)
{
    struct circuit *circuit = malloc(sizeof *circuit);
    if (!circuit)
        return NULL;
    *circuit = (struct circuit){.forwarder = forwarder, .tag = tag};
    list_init(&circuit->node);
    list_init(&circuit->due_node);
    for (int side = 0; side < 2; side++) {
        struct flow *flow = &circuit->flows[side];
        circuit->legs[side] = (struct leg){.place = {legs[side].connection, legs[side].channel, -1},
                                           .may_write = true};
        *flow = (struct flow){
            .circuit = circuit, .source = &circuit->legs[side], .target = &circuit->legs[!side]};
        list_init(&flow->receiving);
        list_init(&flow->filled);
    }
    if (adopt_leg(&circuit->flows[0], &legs[0]) && adopt_leg(&circuit->flows[1], &legs[1]))
        return circuit;
    int error = errno;
    circuit_free(circuit);
    errno = error;
    return NULL;
}

void circuit_start(struct circuit *circuit)
{
    for (int side = 0; side < 2; side++) {
        struct leg *leg = &circuit->legs[side];
        uint64_t token = (uintptr_t)&circuit->flows[side];
        if (leg->place.socket_fd >= 0 &&
            !os_watch(circuit->forwarder->poller, leg->place.socket_fd, token))
            close_socket(circuit, leg);
    }
    circuit_schedule(circuit);
}

void circuit_free(struct circuit *circuit)
{
    for (int side = 0; side < 2; side++) {
        close_socket(circuit, &circuit->legs[side]);
        free(circuit->flows[side].end);
    }
    free(circuit);
}
