/* The plain model: a channel's operations applied one by one, in posting order, to an array. */
#include <string.h>

#include "world.h"

struct model {
    uint8_t memory[REGION_BYTES];
    /* What a cancelled operation touches is unknown, until a later write has ended. */
    bool known[REGION_BYTES], haunted[REGION_BYTES];
};

struct span {
    uint64_t local, remote, nbytes;
};

bool is_poisoned(const uint8_t *bytes, size_t nbytes)
{
    return !nbytes || (bytes[0] == POISON && !memcmp(bytes, bytes + 1, nbytes - 1));
}

void model_sight(const struct stream *stream, struct sighting *sighting)
{
    sighting->posted = stream->closed ? 0 : stream->posted;
    memcpy(sighting->memory, stream->is_freed ? stream->kept : stream->memory, REGION_BYTES);
}

static bool signals(const struct record *record, enum lane_kind kind)
{
    return kind == MESSAGES ? record->request.opcode == TBR_SEND
                            : record->request.flags & TBR_NOTIFY;
}

static bool is_body_of(const struct record *record, enum lane_kind kind, const uint8_t *body,
                       uint64_t size)
{
    const struct tbr_request *request = &record->request;
    if (kind == MESSAGES)
        return size == request->nbytes && !memcmp(body, record->data, size);
    struct tbr_notification expected = {request->operand, request->key,
                                        request->rows ? UINT64_MAX : request->offset,
                                        request->nbytes};
    return size == sizeof expected && !memcmp(body, &expected, size);
}

/* It must be a later one than the last. model_check sees to it that none was skipped. */
void model_deliver(struct stream *stream, enum lane_kind kind, const uint8_t *body, uint64_t size)
{
    struct record *record;
    do {
        CHECK(stream->next_delivery[kind] < stream->posted);
        record = &stream->records[stream->next_delivery[kind]++];
    } while (!signals(record, kind) || !is_body_of(record, kind, body, size));
    record->delivered = true;
    CHECK(!record->follows_refusal);
    model_sight(stream, &record->at_delivery);
}

static unsigned spans_of(const struct record *record, struct span spans[MAX_ROWS])
{
    const struct tbr_request *request = &record->request;
    unsigned count = 0;
    if (request->opcode == OWNERS_STORE)
        spans[count++] = (struct span){0, 0, REGION_BYTES};
    else if (request->opcode == TBR_FETCH_ADD || request->opcode == TBR_COMPARE_SWAP)
        spans[count++] = (struct span){0, request->offset, 8};
    else if (request->opcode != TBR_SEND && !request->rows && !record->is_refusable)
        spans[count++] = (struct span){0, request->offset, request->nbytes};
    for (uint64_t row = 0; request->rows && row < request->nbytes / request->row_bytes; row++)
        if (record->rows[row] != UINT64_MAX)
            spans[count++] =
                (struct span){row * request->row_bytes, record->rows[row], request->row_bytes};
    return count;
}

static bool all_known(const struct model *model, uint64_t offset, uint64_t nbytes)
{
    return !memchr(model->known + offset, false, nbytes);
}

static void apply_atomic(struct model *model, const struct record *record)
{
    const struct tbr_request *request = &record->request;
    uint64_t word = record->value;
    for (unsigned at = 0; at < 8; at++)
        CHECK(!model->known[request->offset + at] ||
              model->memory[request->offset + at] == (uint8_t)(word >> 8 * at));
    if (request->opcode == TBR_FETCH_ADD)
        word += request->operand;
    else if (word == request->expected)
        word = request->operand;
    memcpy(model->memory + request->offset, &word, 8);
    memset(model->known + request->offset, true, 8);
}

static void apply_sums(struct model *model, const uint8_t *data, struct span span)
{
    for (uint64_t at = span.remote; at < span.remote + span.nbytes; at += 4, data += 4) {
        uint32_t sum, addend;
        memcpy(&sum, model->memory + at, 4);
        memcpy(&addend, data, 4);
        sum += addend;
        memcpy(model->memory + at, &sum, 4);
        memset(model->known + at, all_known(model, at, 4), 4);
    }
}

static void apply(struct model *model, const struct record *record, struct span span)
{
    const uint8_t *data = record->data + span.local;
    uint8_t opcode = record->request.opcode;
    if (opcode == TBR_READ) {
        for (uint64_t at = 0; at < span.nbytes && !record->status; at++)
            CHECK(!model->known[span.remote + at] || data[at] == model->memory[span.remote + at]);
    } else if (record->status && !record->delivered) {
        memset(model->known + span.remote, false, span.nbytes);
        memset(model->haunted + span.remote, true, span.nbytes);
    } else if (opcode == OWNERS_STORE) {
        memcpy(model->memory, data, REGION_BYTES);
        for (unsigned at = 0; at < REGION_BYTES; at++)
            model->known[at] = !model->haunted[at];
    } else if (opcode == TBR_WRITE) {
        memcpy(model->memory + span.remote, data, span.nbytes);
        memset(model->known + span.remote, true, span.nbytes);
        memset(model->haunted + span.remote, record->status != TBR_OK, span.nbytes);
    } else if (opcode == TBR_ACCUMULATE) {
        apply_sums(model, data, span);
        if (record->status)
            memset(model->haunted + span.remote, true, span.nbytes);
    } else {
        apply_atomic(model, record);
    }
}

/* The bytes in `certain` had to be as the model has them, unless a later operation could have
 * changed them by then. */
static void check_sighting(const struct model *model, const struct stream *stream, unsigned index,
                           const struct sighting *sighting, bool certain[REGION_BYTES])
{
    for (unsigned later = index + 1; later < sighting->posted; later++) {
        struct span spans[MAX_ROWS];
        if (stream->records[later].request.opcode != TBR_READ)
            for (unsigned count = spans_of(&stream->records[later], spans); count--;)
                memset(certain + spans[count].remote, false, spans[count].nbytes);
    }
    unsigned wrong = 0;
    for (unsigned at = 0; at < REGION_BYTES; at++)
        wrong |= certain[at] & model->known[at] & (sighting->memory[at] != model->memory[at]);
    CHECK(!wrong || !sighting->posted);
}

static void check_status(const struct stream *stream, const struct record *record)
{
    int status = record->status;
    bool is_signal = signals(record, MESSAGES) || signals(record, NOTIFICATIONS);
    CHECK(record->reported && is_poisoned(record->buffer, record->request.nbytes));
    /* After an abort, a message may be stranded behind one that never arrived. */
    CHECK(status || record->delivered == is_signal || world.was_aborted);
    CHECK(!record->is_refusable || (status && !record->delivered));
    CHECK(!status || (status == TBR_CANCELLED && record->cancelled) ||
          (status == TBR_OUT_OF_RANGE && record->is_refusable) ||
          (status == TBR_FAULT && world.memory_refuses) ||
          (status == TBR_NO_REGION && stream->closed) ||
          (status == TBR_CLOSED && is_signal) || /* it had no credit, and the peer closed */
          (status >= TBR_CLOSED && status <= TBR_PEER_LOST && world.was_aborted));
}

void model_check(const struct stream *stream)
{
    static struct model model;
    memcpy(model.memory, stream->initial, REGION_BYTES);
    memset(model.known, true, REGION_BYTES);
    memset(model.haunted, false, REGION_BYTES);
    for (unsigned index = 0; index < stream->posted; index++) {
        const struct record *record = &stream->records[index];
        bool certain[REGION_BYTES] = {false};
        struct span spans[MAX_ROWS];
        check_status(stream, record);
        for (unsigned at = 0, count = spans_of(record, spans); at < count; at++) {
            apply(&model, record, spans[at]);
            memset(certain + spans[at].remote, true, spans[at].nbytes);
        }
        /* A fence, like a signal, vouches for all that came before it. */
        if (record->request.flags & TBR_FENCE)
            memset(certain, true, REGION_BYTES);
        if (!record->status)
            check_sighting(&model, stream, index, &record->at_report, certain);
        memset(certain, true, REGION_BYTES);
        if (record->delivered)
            check_sighting(&model, stream, index, &record->at_delivery, certain);
    }
    for (unsigned at = 0; at < REGION_BYTES; at++)
        CHECK(stream->closed ? stream->memory[at] == POISON
                             : !model.known[at] || stream->memory[at] == model.memory[at]);
    for (unsigned kind = 0; kind < LANE_KINDS; kind++)
        CHECK(stream->receivers[kind].finished &&
              is_poisoned(stream->receivers[kind].buffer, MAX_MESSAGE));
}
