/* Running one collective: the labels first, and then the steps of its schedule. */
#include "core/user_memory.h"
#include "group.h"
#include "util/faults.h"

/* What is sent before the labels agree must fit the neighbour's credit, in case they do not. */
#define MOST_EAGER_SENDS 8
/* Copying a smaller piece, or the last, costs less than waiting for the answer that frees it. */
#define LEAST_LENT (128 * KIB)
#define DIRECT_SENDS_IN_A_ROW 4
#define CALL_BYTES (TBR_LABEL_BYTES - TBR_SHAPE_BYTES)

static bool reserve(uint8_t **memory, uint64_t *capacity, uint64_t nbytes)
{
    if (nbytes > *capacity) {
        free(*memory);
        *memory = malloc(nbytes);
        *capacity = *memory ? nbytes : 0;
    }
    return nbytes <= *capacity;
}

void schedule_begin(tbr_group *group, const struct tbr_schedule *schedule, void *out,
                    const void *source)
{
    group->run = (struct run){.schedule = schedule, .shape = schedule->label + CALL_BYTES};
    group->outcome = TBR_RUNNING;
    if (!messages_open(group) ||
        !reserve(&group->told, &group->told_capacity, schedule->told_bytes * group->size) ||
        !reserve(&group->scratch, &group->scratch_capacity, schedule->scratch_bytes))
        group_fail(group, NULL, TBR_FAILED, TBR_NO_MEMORY);
    uint8_t **arrays = group->run.arrays;
    arrays[TBR_SOURCE] = (uint8_t *)source;
    arrays[TBR_OUT] = out;
    arrays[TBR_TOLD] = group->told;
    arrays[TBR_SCRATCH] = group->scratch;
    memcpy(group->labels + group->rank * TBR_LABEL_BYTES, schedule->label, TBR_LABEL_BYTES);
    for (uint32_t at = 0; at < group->neighbour_count; at++)
        neighbour_check_notice(&group->neighbours[at]);
}

void schedule_end(tbr_group *group)
{
    bool lacks_label = group->run.relayed < group->relay_count;
    if (group->run.schedule)
        group->report.awaited = lacks_label ? (int)group->relays[group->run.relayed].origin : -1;
    if (group->run.schedule && group->outcome > TBR_MISMATCHED)
        messages_recall_arrays(group);
    free(group->run.source_copy);
    group->run = (struct run){0};
}

static void part_source_from_out(tbr_group *group)
{
    struct run *run = &group->run;
    const struct tbr_schedule *schedule = run->schedule;
    uintptr_t source = (uintptr_t)run->arrays[TBR_SOURCE], out = (uintptr_t)run->arrays[TBR_OUT];
    if (source >= out + schedule->out_bytes || out >= source + schedule->source_bytes ||
        (schedule->source_within >= 0 && source - out == (uint64_t)schedule->source_within))
        return;
    if (!(run->source_copy = malloc(schedule->source_bytes)))
        group_fail(group, NULL, TBR_FAILED, TBR_NO_MEMORY);
    else if (!try_copy(run->source_copy, run->arrays[TBR_SOURCE], schedule->source_bytes))
        group_fail(group, NULL, TBR_FAILED, TBR_FAULT);
    run->arrays[TBR_SOURCE] = run->source_copy;
}

/* ---- Labels ---- */

static uint32_t told_by(const struct tbr_schedule *schedule, uint32_t rank)
{
    bool tells = schedule->teller < 0 || (uint32_t)schedule->teller == rank;
    return tells ? (uint32_t)schedule->told_bytes : 0;
}

static bool tell(tbr_group *group)
{
    struct run *run = &group->run;
    const struct tbr_schedule *schedule = run->schedule;
    uint32_t before = run->told, nbytes = told_by(schedule, group->rank);
    for (; run->told < group->neighbour_count; run->told++) {
        struct neighbour *neighbour = &group->neighbours[run->told];
        if (neighbour->route.is_told &&
            !neighbour_send(neighbour, schedule->label, run->arrays[TBR_SOURCE], nbytes, false))
            break;
    }
    return run->told != before;
}

/* Even a label that disagrees goes on, so that every rank sees the same ones. */
static bool hear(tbr_group *group)
{
    struct run *run = &group->run;
    const struct tbr_schedule *schedule = run->schedule;
    const struct tbr_relay *relay = &group->relays[run->relayed];
    struct neighbour *from = &group->neighbours[relay->from];
    const uint8_t *payload;
    const struct header *header = neighbour_peek(from, &payload);
    if (!header)
        return false;
    bool agrees = !memcmp(header->label, schedule->label, CALL_BYTES);
    if (!header->is_label || (agrees && header->nbytes != told_by(schedule, relay->origin))) {
        group_fail(group, from, TBR_FAILED, TBR_PEER_FAULTY);
        return false;
    }
    if (relay->onward >= 0 && !neighbour_send(&group->neighbours[relay->onward], header->label,
                                              payload, header->nbytes, false))
        return false;
    if (agrees && header->nbytes)
        memcpy(group->told + relay->origin * schedule->told_bytes, payload, header->nbytes);
    uint8_t *label = group->labels + relay->origin * TBR_LABEL_BYTES, *shape = label + CALL_BYTES;
    memcpy(label, header->label, TBR_LABEL_BYTES);
    run->shape = *run->shape ? run->shape : shape;
    run->disagrees |= !agrees || (*shape && memcmp(shape, run->shape, TBR_SHAPE_BYTES));
    run->relayed++;
    neighbour_consume(from);
    return true;
}

/* ---- Steps ---- */

static uint8_t *address_of(const struct run *run, uint64_t place)
{
    return run->arrays[place >> TBR_ARRAY_SHIFT] + (place & ((UINT64_C(1) << TBR_ARRAY_SHIFT) - 1));
}

static bool send_next(tbr_group *group)
{
    struct run *run = &group->run;
    if (run->sent == run->schedule->send_count)
        return false;
    const struct tbr_step *step = &run->schedule->sends[run->sent];
    bool lends = step->nbytes >= LEAST_LENT && run->sent + 1 < run->schedule->send_count;
    struct neighbour *to = &group->neighbours[step->neighbour];
    const uint8_t *piece = address_of(run, step->first);
    /* Nobody could tell a direct piece from the next collective's, if the labels disagreed. */
    if (step->after > run->stored || (step->is_direct && run->relayed < group->relay_count))
        return false;
    if (step->is_direct ? !neighbour_send_direct(to, piece, step->nbytes, lends)
                        : !neighbour_send(to, NULL, piece, step->nbytes, lends))
        return false;
    run->sent++;
    return true;
}

/* The neighbour has nothing to do until they come, so they go before our own stores. */
static bool send_direct_pieces(tbr_group *group)
{
    struct run *run = &group->run;
    uint32_t before = run->sent;
    while (run->sent < smaller(before + DIRECT_SENDS_IN_A_ROW, run->schedule->send_count) &&
           run->schedule->sends[run->sent].is_direct && send_next(group)) {
    }
    if (run->sent != before)
        messages_submit(group);
    return run->sent != before;
}

/* Whether the first `count` sends no longer need their memory. */
static bool sends_have_ended(const tbr_group *group, uint32_t count)
{
    const struct run *run = &group->run;
    if (count > run->sent)
        return false;
    for (uint32_t at = 0; count && run->loans && at < group->neighbour_count; at++) {
        const struct neighbour *neighbour = &group->neighbours[at];
        for (const struct ticket *loan = neighbour->loans; loan < neighbour->loans + OUTBOX_SLOTS;
             loan++)
            if (neighbour->has_failed_loan || (loan->operation && loan->number < count))
                return false;
    }
    return true;
}

/* Offers the targets of direct pieces as soon as nothing needs what is in them. */
static void expect_pieces(tbr_group *group)
{
    struct run *run = &group->run;
    for (; run->expected < run->schedule->store_count; run->expected++) {
        const struct tbr_step *step = &run->schedule->stores[run->expected];
        if (step->is_direct &&
            !(sends_have_ended(group, step->after) &&
              neighbour_expect_direct(&group->neighbours[step->neighbour],
                                      address_of(run, step->target), step->nbytes)))
            return;
    }
}

static void store(const tbr_group *group, const struct tbr_step *step)
{
    const struct run *run = &group->run;
    uint8_t *target = address_of(run, step->target), *first = address_of(run, step->first);
    if (step->first_terms)
        average_step(step, run->schedule->reduction, group->size, target, first,
                     address_of(run, step->second));
    else if (step->second)
        tbr_reduce(run->schedule->reduction, target, first, address_of(run, step->second),
                   step->nbytes);
    else if (target != first)
        memcpy(target, first, step->nbytes);
}

static bool try_store(const tbr_group *group, const struct tbr_step *step)
{
    TRY_ACCESS(store(group, step));
}

static bool store_next(tbr_group *group)
{
    struct run *run = &group->run;
    if (run->stored == run->schedule->store_count)
        return false;
    const struct tbr_step *step = &run->schedule->stores[run->stored];
    struct neighbour *from = step->neighbour < 0 ? NULL : &group->neighbours[step->neighbour];
    if (step->is_direct) {
        bool has_come = run->stored < run->expected && neighbour_take_direct(from);
        run->stored += has_come;
        return has_come;
    }
    const uint8_t *piece = NULL;
    const struct header *header = from ? neighbour_peek(from, &piece) : NULL;
    if ((from && !header) || !sends_have_ended(group, step->after))
        return false;
    if (header && (header->is_label || header->nbytes != step->nbytes)) {
        group_fail(group, from, TBR_FAILED, TBR_PEER_FAULTY);
        return false;
    }
    run->arrays[TBR_PIECE] = (uint8_t *)piece;
    if (!try_store(group, step)) {
        group_fail(group, NULL, TBR_FAILED, TBR_FAULT);
        return false;
    }
    if (from)
        neighbour_consume(from);
    run->stored++;
    return true;
}

static void finish(tbr_group *group, int outcome)
{
    if (group->run.loans || group->outcome != TBR_RUNNING)
        return;
    group->report.finished++;
    group->outcome = outcome;
}

bool schedule_advance(tbr_group *group, bool may_send)
{
    struct run *run = &group->run;
    const struct tbr_schedule *schedule = run->schedule;
    if (!run->has_begun)
        part_source_from_out(group);
    run->has_begun = true;
    bool moved = group->outcome == TBR_RUNNING && tell(group);
    if (run->told < group->neighbour_count || group->outcome != TBR_RUNNING)
        return moved;
    while (run->relayed < group->relay_count && hear(group))
        moved = true;
    if (run->relayed < group->relay_count)
        return (may_send && schedule->is_eager && run->sent < MOST_EAGER_SENDS &&
                send_next(group)) ||
               moved;
    if (run->disagrees) {
        finish(group, TBR_MISMATCHED);
        return moved;
    }
    expect_pieces(group);
    moved |= send_direct_pieces(group);
    /* Stores come first, while what they combine is still in the cache. */
    moved |= store_next(group) || (may_send && send_next(group));
    if (run->sent == schedule->send_count && run->stored == schedule->store_count)
        finish(group, TBR_FINISHED);
    return moved;
}
