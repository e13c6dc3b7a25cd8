/* The two applications: they post, cancel and receive at random, and close a region. */
#include <string.h>

#include "util/faults.h"
#include "world.h"

static const struct region *find_region(void *context, uint64_t key)
{
    struct side *peer = &world.sides[context == &world.sides[0]];
    return key < CHANNELS && !peer->streams[key].closed ? &peer->streams[key].region : NULL;
}

/* Moves an operation's bytes between the model's copy and the buffer that the core has. */
static void copy_runs(struct record *record, bool to_buffer)
{
    const struct tbr_request *request = &record->request;
    const struct tbr_run whole = {record->buffer, request->nbytes};
    const struct tbr_run *run = request->runs ? request->runs : &whole;
    for (uint64_t start = 0; start < request->nbytes; start = run++->end)
        memcpy(to_buffer ? run->memory : record->data + start,
               to_buffer ? record->data + start : run->memory, run->end - start);
}

/* From this moment the buffer is the application's. */
static void report(void *context, struct op *op)
{
    struct side *side = context;
    side->reported[side->reported_count++] = op;
    if (op->request.opcode == TBR_RECEIVE || op->request.opcode == TBR_RECEIVE_NOTIFICATION)
        return;
    struct stream *stream = &side->streams[op->request.channel];
    struct record *record = &stream->records[op->request.user_data];
    CHECK(!record->reported);
    /* What a fence or a message vouches for has ended too. */
    bool vouches =
        !op->status && ((op->request.flags & TBR_FENCE) || op->request.opcode == TBR_SEND);
    for (const struct record *earlier = stream->records; vouches && earlier < record; earlier++)
        CHECK(earlier->reported || earlier->request.opcode == TBR_SEND ||
              earlier->op->state == OP_ENDED);
    record->reported = true;
    record->status = op->status;
    record->value = op->value;
    record->is_unanswered = world.halts && op->status && op->status < TBR_CANCELLED;
    if (op->request.opcode == TBR_READ)
        copy_runs(record, false);
    memset(record->buffer, POISON, record->request.nbytes);
    memset(record->runs, POISON, sizeof record->runs);
    model_sight(stream, &record->at_report);
}

static void guard(void *context, const void *address, bool held)
{
    static bool is_held;
    CHECK(context && address && held != is_held);
    is_held = held;
}

bool faults_catch(sigjmp_buf *escape)
{
    (void)escape;
    return !(world.memory_refuses && world.has_faults && one_in(24));
}

void faults_release(void)
{
}

void workload_init(unsigned index)
{
    struct side *side = &world.sides[index];
    struct session_host host = {side, find_region, report, guard};
    CHECK((side->session = session_new(&host, 60 * SECOND, random_word(), world.now)));
    side->reported_count = 0;
    for (unsigned channel = 0; channel < CHANNELS; channel++) {
        struct stream *stream = &side->streams[channel];
        stream->posted = stream->next_delivery[0] = stream->next_delivery[1] = 0;
        stream->closed = stream->is_freed = false;
        stream->region = (struct region){channel, stream->memory, REGION_BYTES, 0, 7, NULL, 0};
        fill_randomly(stream->memory, REGION_BYTES);
        memcpy(stream->initial, stream->memory, REGION_BYTES);
        for (unsigned kind = 0; kind < LANE_KINDS; kind++) {
            struct receiver *receiver = &stream->receivers[kind];
            receiver->op = NULL;
            receiver->finished = false;
            receiver->needed = 0;
            memset(receiver->buffer, POISON, MAX_MESSAGE);
        }
    }
}

static void pick_rows(struct record *record, uint64_t unit)
{
    struct tbr_request *request = &record->request;
    uint64_t count = 1 + below(MAX_ROWS), first = below(MAX_ROWS),
             stride = one_in(2) ? 1 : MAX_ROWS - 1;
    request->rows = record->rows;
    request->row_bytes = unit * (1 + below(REGION_BYTES / MAX_ROWS / unit));
    request->nbytes = count * request->row_bytes;
    for (uint64_t row = 0; row < count; row++) {
        uint64_t index =
            request->opcode == TBR_WRITE ? (first + row * stride) % MAX_ROWS : below(MAX_ROWS);
        bool skipped = request->opcode == TBR_WRITE && row + 1 < count && one_in(6);
        record->rows[row] = skipped ? UINT64_MAX : index * request->row_bytes;
    }
}

static void choose_range(struct record *record)
{
    struct tbr_request *request = &record->request;
    uint64_t unit = request->opcode == TBR_ACCUMULATE ? 4 : 1, units = REGION_BYTES / unit;
    request->nbytes = unit * below((one_in(2) ? units : units / 8) + 1);
    request->offset = unit * below((REGION_BYTES - request->nbytes) / unit + 1);
    if (one_in(world.rows_odds)) {
        pick_rows(record, unit);
    } else if (request->nbytes && one_in(24)) {
        request->offset = REGION_BYTES - request->nbytes + unit;
        record->is_refusable = true;
    }
}

/* They lie in the buffer back to front. Returns the request with the runs as its rows, if that
 * means the same. */
static struct tbr_request split_into_runs(struct record *record)
{
    struct tbr_request *request = &record->request;
    uint64_t unit = request->opcode == TBR_ACCUMULATE ? 4 : 1, start = 0;
    bool as_rows = request->rows && one_in(2);
    for (unsigned at = 0; start < request->nbytes; start = record->runs[at++].end) {
        uint64_t left = request->nbytes - start;
        uint64_t nbytes = unit * (1 + below(smaller(left, one_in(2) ? 40 : left) / unit));
        nbytes = as_rows ? request->row_bytes : at == MAX_ROWS - 1 ? left : nbytes;
        record->runs[at] = (struct tbr_run){record->buffer + left - nbytes, start + nbytes};
    }
    request->runs = record->runs;
    struct tbr_request posted = *request;
    for (uint64_t at = 0; as_rows && at < request->nbytes / request->row_bytes; at++)
        as_rows = request->rows[at] != UINT64_MAX;
    posted.row_bytes = as_rows ? 0 : posted.row_bytes;
    return posted;
}

static struct record *new_record(struct stream *stream, uint8_t opcode)
{
    struct record *record = &stream->records[stream->posted];
    memset(record, 0, offsetof(struct record, buffer));
    record->at_report.posted = record->at_delivery.posted = 0;
    record->request = (struct tbr_request){.opcode = opcode,
                                           .channel = (uint16_t)stream->region.key,
                                           .key = stream->region.key,
                                           .user_data = stream->posted++};
    return record;
}

static void post(struct side *side, struct stream *stream)
{
    static const uint8_t opcodes[] = {TBR_WRITE,        TBR_WRITE,     TBR_WRITE, TBR_READ,
                                      TBR_READ,         TBR_SEND,      TBR_SEND,  TBR_FETCH_ADD,
                                      TBR_COMPARE_SWAP, TBR_ACCUMULATE};
    uint8_t opcode = world.only_chains  ? TBR_WRITE
                     : world.only_reads ? TBR_READ
                                        : opcodes[below(sizeof opcodes)];
    struct record *record = new_record(stream, opcode);
    struct tbr_request *request = &record->request;
    if (request->opcode == TBR_SEND) {
        request->nbytes = one_in(10) && !world.halts ? 0 : 1 + below(one_in(3) ? MAX_MESSAGE : 200);
    } else if (request->opcode == TBR_FETCH_ADD || request->opcode == TBR_COMPARE_SWAP) {
        request->offset = 8 * below(one_in(2) ? 2 : REGION_BYTES / 8);
        request->operand = random_word();
        if (!stream->closed)
            memcpy(&request->expected, stream->memory + request->offset, 8);
    } else {
        choose_range(record);
        request->reduction = request->opcode == TBR_ACCUMULATE ? TBR_UINT32 | TBR_SUM : 0;
        request->operand = request->user_data;
        if (request->opcode != TBR_READ)
            request->flags =
                (one_in(4) ? TBR_NOTIFY : 0) | (one_in(world.fence_odds) ? TBR_FENCE : 0);
    }
    request->flags |= world.halts ? TBR_HALTS : 0;
    fill_randomly(record->data, request->nbytes);
    record->data[0] = (uint8_t)request->user_data; /* tells messages of one size apart */
    request->local = record->buffer;
    bool is_atomic = request->opcode == TBR_FETCH_ADD || request->opcode == TBR_COMPARE_SWAP;
    struct tbr_request posted = !is_atomic && one_in(4) ? split_into_runs(record) : *request;
    copy_runs(record, true);
    CHECK((record->op = op_new(&posted)));
    session_post(side->session, record->op, world.now);
}

static void cancel(unsigned index, struct op *op)
{
    if (op_is_moving(op))
        rails_quiesce(index);
    session_cancel(world.sides[index].session, op, world.now);
    CHECK(op->reported);
}

static bool is_idle(const struct stream *stream)
{
    for (unsigned at = 0; at < stream->posted; at++)
        if (!stream->records[at].reported)
            return false;
    return true;
}

/* A late copy of an earlier stripe would undo this. */
static void store_as_owner(struct stream *stream)
{
    struct record *record = new_record(stream, OWNERS_STORE);
    record->reported = true;
    fill_randomly(record->data, REGION_BYTES);
    memcpy(stream->memory, record->data, REGION_BYTES);
}

/* A message that succeeded vouches for the operations that were cancelled before it. */
static bool has_ended_at_peer(const struct stream *stream)
{
    for (const struct record *record = stream->records + stream->posted;
         record-- > stream->records;) {
        if (record->cancelled || (record->request.opcode == TBR_SEND && !record->status))
            return !record->cancelled;
    }
    return true;
}

/* A late copy of an earlier read would put poison on its rail. */
static void free_as_owner(struct stream *stream)
{
    stream->is_freed = true;
    memcpy(stream->kept, stream->memory, REGION_BYTES);
    memset(stream->memory, POISON, REGION_BYTES);
}

void workload_restore(struct stream *stream)
{
    if (!stream->is_freed)
        return;
    CHECK(is_poisoned(stream->memory, REGION_BYTES));
    memcpy(stream->memory, stream->kept, REGION_BYTES);
    stream->is_freed = false;
}

/* Cancels the messages and notifications that would tell the peer that all is well. */
static void answer_refusal(unsigned index, struct stream *stream, struct record *refused)
{
    /* A message or a notification that fails may have been overtaken. And memory may refuse a
     * second copy of a store whose first has landed. */
    bool may_have_landed = (refused->request.flags & TBR_NOTIFY) ||
                           (refused->status == TBR_FAULT && refused->request.opcode != TBR_READ);
    bool has_lost_data = !refused->cancelled && (refused->is_refusable || !may_have_landed);
    for (struct record *later = stream->records + stream->posted; --later > refused;) {
        bool signals = later->request.opcode == TBR_SEND || (later->request.flags & TBR_NOTIFY);
        if (signals && has_lost_data) {
            CHECK(!later->delivered);
            later->follows_refusal = later->cancelled = true;
            if (later->op)
                cancel(index, later->op);
        }
    }
    refused->is_unanswered = false;
    session_resume(world.sides[index].session, (uint32_t)stream->region.key, world.now);
}

static void answer_refusals(unsigned index)
{
    for (unsigned channel = 0; channel < CHANNELS; channel++) {
        struct stream *stream = &world.sides[index].streams[channel];
        for (unsigned at = 0; at < stream->posted; at++)
            if (stream->records[at].is_unanswered)
                answer_refusal(index, stream, &stream->records[at]);
    }
}

static void close_region(unsigned owner, struct stream *stream)
{
    rails_quiesce(owner);
    stream->closed = true;
    session_forget_region(world.sides[owner].session, &stream->region);
    memset(stream->memory, POISON, REGION_BYTES);
}

void workload_act(unsigned index)
{
    struct side *side = &world.sides[index];
    struct stream *stream = &side->streams[one_in(2) ? 0 : below(CHANNELS)];
    struct record *victim =
        &stream->records[stream->posted - smaller(1 + below(4), stream->posted)];
    struct receiver *receiver = &stream->receivers[below(LANE_KINDS)];
    bool has_room = stream->posted < MAX_RECORDS;
    workload_restore(stream);
    if (!world.only_reads && one_in(10)) {
        /* Empty messages cannot be told apart, so none of them may go missing. */
        if (stream->posted && victim->op &&
            (victim->request.nbytes || victim->request.opcode != TBR_SEND)) {
            victim->cancelled = true;
            cancel(index, victim->op);
        }
    } else if (one_in(10)) {
        if (receiver->op)
            cancel(!index, receiver->op);
    } else if (stream == &side->streams[FRAGILE] && !stream->closed && one_in(8)) {
        close_region(!index, stream);
    } else if (has_room && !stream->closed && is_idle(stream) && one_in(2)) {
        (has_ended_at_peer(stream) && one_in(2) ? free_as_owner : store_as_owner)(stream);
    } else if (has_room) {
        post(side, stream);
    }
}

/* Returns whether it posted a receive. */
bool workload_receive(unsigned index, bool eagerly)
{
    bool posted = false;
    for (unsigned lane = 0; lane < CHANNELS * LANE_KINDS; lane++) {
        struct receiver *receiver = &world.sides[!index].streams[lane / 2].receivers[lane % 2];
        if (receiver->op || receiver->finished || !(eagerly || one_in(4)))
            continue;
        uint64_t room = lane % 2 ? sizeof(struct tbr_notification) : one_in(2) ? MAX_MESSAGE : 100;
        receiver->op = op_new(
            &(struct tbr_request){.opcode = lane % 2 ? TBR_RECEIVE_NOTIFICATION : TBR_RECEIVE,
                                  .channel = (uint16_t)(lane / 2),
                                  .local = receiver->buffer,
                                  .nbytes = larger(room, receiver->needed)});
        CHECK(receiver->op && is_poisoned(receiver->buffer, MAX_MESSAGE));
        session_post(world.sides[index].session, receiver->op, world.now);
        posted = true;
    }
    return posted;
}

static void take_receive(struct stream *stream, const struct op *op)
{
    enum lane_kind kind = op->request.opcode == TBR_RECEIVE ? MESSAGES : NOTIFICATIONS;
    struct receiver *receiver = &stream->receivers[kind];
    CHECK(receiver->op == op);
    receiver->op = NULL;
    receiver->needed = op->status == TBR_TOO_BIG ? op->value : 0;
    if (op->status == TBR_TOO_BIG)
        CHECK(op->value > op->request.nbytes && op->value <= MAX_MESSAGE);
    else if (!op->status)
        model_deliver(stream, kind, receiver->buffer, op->value);
    else if (op->status == TBR_FAULT)
        CHECK(world.memory_refuses);
    else if (op->status != TBR_CANCELLED)
        CHECK((receiver->finished = world.is_ending));
    memset(receiver->buffer, POISON, op->request.nbytes);
}

void workload_reap(unsigned index)
{
    struct side *side = &world.sides[index];
    if (world.halts && (!world.has_faults || one_in(8)))
        answer_refusals(index);
    for (unsigned at = 0; at < side->reported_count; at++) {
        struct op *op = side->reported[at];
        if (op->request.opcode == TBR_RECEIVE || op->request.opcode == TBR_RECEIVE_NOTIFICATION)
            take_receive(&world.sides[!index].streams[op->request.channel], op);
        else
            side->streams[op->request.channel].records[op->request.user_data].op = NULL;
        op_release(op);
    }
    for (unsigned at = 0; world.only_reads && side->reported_count && at < CHANNELS; at++) {
        struct stream *stream = &side->streams[at];
        if (!stream->closed && !stream->is_freed && is_idle(stream) && has_ended_at_peer(stream) &&
            !world.is_ending)
            free_as_owner(stream);
    }
    side->reported_count = 0;
}

bool workload_is_done(unsigned index)
{
    for (unsigned channel = 0; channel < CHANNELS; channel++)
        if (!is_idle(&world.sides[index].streams[channel]))
            return false;
    return true;
}
