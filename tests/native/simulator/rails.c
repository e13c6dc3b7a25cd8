/* The simulated rails. Reads and writes are split in two, as the engine's threads split them. */
#include <string.h>

#include "world.h"

static void connect_rail(struct rail *rail)
{
    uint32_t salts[] = {(uint32_t)random_word(), (uint32_t)random_word()};
    rail->is_cut = false;
    for (unsigned side = 0; side < 2; side++) {
        struct end *end = &rail->ends[side];
        struct link_traits traits = {{salts[side], salts[!side], rail->checksum},
                                     0,
                                     rail->lossy,
                                     rail->scatters,
                                     rail->ring_frames};
        end->link = link_new(world.sides[side].session, &traits, world.now);
        CHECK(end->link);
        end->learns_of_cut_at = NEVER;
        /* A stream that cannot be redialled still holds the bytes of its last run. */
        if (!rail->lossy)
            end->out.count = end->out.visible = 0;
        end->out.release_at = world.now;
    }
}

void rails_init(void)
{
    world.rail_count = 1 + (unsigned)below(RAILS);
    for (unsigned at = 0; at < world.rail_count; at++) {
        struct rail *rail = &world.rails[at];
        rail->lossy = one_in(3);
        rail->ring_frames = rail->lossy && !one_in(3) ? 32u << below(8) : 0;
        rail->scatters = !rail->lossy && !one_in(3);
        rail->checksum = rail->lossy || !one_in(3);
        rail->delay = MICROSECOND << below(13);
        rail->capacity = PIPE_BYTES >> below(7);
        rail->damage_odds = rail->checksum && one_in(2) ? 8u << below(5) : 0;
        for (unsigned side = 0; side < 2; side++) {
            struct end *end = &rail->ends[side];
            end->out.count = end->out.visible = 0;
            end->writing = end->reading = false;
        }
        connect_rail(rail);
    }
}

static void damage(struct pipe *pipe, size_t from)
{
    /* A write often begins with a small frame on which the next one depends. */
    size_t span = one_in(2) ? pipe->count - from : smaller(pipe->count - from, 96);
    size_t start = from + below(span), nbytes = 1 + below(pipe->count - start);
    if (one_in(2)) {
        pipe->bytes[start] ^= (uint8_t)(1 << below(8));
    } else if (one_in(2)) {
        memmove(pipe->bytes + start, pipe->bytes + start + nbytes, pipe->count - start - nbytes);
        pipe->count -= nbytes;
    } else {
        start = one_in(2) ? from : start;
        nbytes = one_in(2) ? pipe->count - start : nbytes;
        memmove(pipe->bytes + start + nbytes, pipe->bytes + start, pipe->count - start);
        pipe->count += nbytes;
    }
}

static size_t room_of(const struct rail *rail, const struct end *end)
{
    return rail->capacity - smaller(end->out.count, rail->capacity);
}

static void finish_write(struct rail *rail, struct end *end)
{
    static const uint8_t poison[] = {POISON, POISON, POISON, POISON,
                                     POISON, POISON, POISON, POISON};
    struct pipe *pipe = &end->out;
    unsigned count;
    const struct piece *pieces = link_seal(end->link, &count);
    size_t before = pipe->count, room = pieces ? room_of(rail, end) : 0;
    if (!pieces)
        link_meet_fault(end->link, false);
    room = one_in(8) ? below(room + 1) : room;
    for (unsigned at = 0; at < count && room; at++) {
        size_t nbytes = smaller(pieces[at].nbytes, room);
        piece_load(&pieces[at], pipe->bytes + pipe->count, nbytes);
        pipe->count += nbytes;
        room -= nbytes;
    }
    size_t written = pipe->count - before;
    CHECK(!memmem(pipe->bytes + before, written, poison, sizeof poison));
    if (before == pipe->visible)
        pipe->release_at = larger(pipe->release_at, world.now + below(rail->delay));
    if (rail->is_cut)
        pipe->count = before;
    else if (written && world.has_faults && one_in(rail->damage_odds))
        damage(pipe, before);
    end->writing = false;
    link_sent(end->link, written, world.now);
}

static void finish_read(struct end *end, struct pipe *pipe)
{
    size_t left = one_in(6) ? below(pipe->visible + 1) : pipe->visible, total = 0;
    for (unsigned at = 0; at < end->space_count; at++) {
        size_t nbytes = smaller(end->spaces[at].nbytes, left - total);
        if (end->spaces[at].data)
            space_store(&end->spaces[at], 0, pipe->bytes + total, nbytes);
        total += nbytes;
    }
    memmove(pipe->bytes, pipe->bytes + total, pipe->count - total);
    pipe->count -= total;
    pipe->visible -= total;
    end->reading = false;
    link_digest(end->link, total, false);
    link_received(end->link, total, world.now);
    for (; link_place_held(end->link); link_finish_held(end->link))
        link_store_held(end->link);
}

static void quiesce_end(struct rail *rail, unsigned side)
{
    if (rail->ends[side].writing)
        finish_write(rail, &rail->ends[side]);
    if (rail->ends[side].reading)
        finish_read(&rail->ends[side], &rail->ends[!side].out);
}

void rails_quiesce(unsigned side)
{
    for (unsigned at = 0; at < world.rail_count; at++)
        quiesce_end(&world.rails[at], side);
}

/* Each end notices in its own time, and until then may still read what was on its way. */
static void cut(struct rail *rail)
{
    if (rail->is_cut)
        return;
    rail->is_cut = true;
    rail->returns_at = world.now + below(MILLISECOND << below(9));
    for (unsigned side = 0; side < 2; side++)
        rail->ends[side].learns_of_cut_at = world.now + below(MICROSECOND << below(18));
}

static void harm(struct rail *rail)
{
    struct end *end = &rail->ends[below(2)];
    uint64_t choice = below(8);
    if (choice < 2)
        cut(rail);
    else if (choice < 5)
        end->out.release_at = world.now + below(MILLISECOND << below(11));
    else if (choice < 6 && end->link)
        link_leave(end->link, world.now);
    else if (end->link)
        link_plan(end->link, 16u << below(8), one_in(4) ? 0 : 64u << below(8));
}

static bool step_end(struct rail *rail, unsigned side, uint64_t *next)
{
    struct end *end = &rail->ends[side];
    struct pipe *in = &rail->ends[!side].out;
    struct session *session = world.sides[side].session;
    struct tbr_rail_stats stats;
    link_stats(end->link, &stats);
    if (stats.state == TBR_RAIL_SILENT)
        cut(rail); /* the scheduler redials it */
    if (world.now >= end->learns_of_cut_at)
        link_fail(end->link, 0);
    if (link_is_done(end->link)) {
        quiesce_end(rail, side);
        link_free(end->link, world.now);
        end->link = NULL;
        cut(rail);
        return true;
    }
    if (in->visible < in->count && world.now >= in->release_at) {
        in->visible = one_in(3) ? in->visible + 1 + below(in->count - in->visible) : in->count;
        in->release_at = world.now + below(rail->delay);
    }
    *next = smaller(
        *next, smaller(end->learns_of_cut_at, in->visible < in->count ? in->release_at : NEVER));
    bool may_start = !session_end_status(session) || session_finished(session);
    bool can_write =
        end->writing || (may_start && room_of(rail, end) && link_has_output(end->link));
    if (can_write && !one_in(4)) {
        if (!end->writing)
            end->writing = link_fill(end->link, world.now);
        if (end->writing && !one_in(4))
            finish_write(rail, end);
    }
    bool can_read = end->reading || (may_start && in->visible);
    if (can_read && !one_in(4)) {
        if (!end->reading)
            end->space_count = link_expect(end->link, end->spaces);
        end->reading = true;
        if (!one_in(4))
            finish_read(end, in);
    }
    return can_write || can_read;
}

bool rails_step(uint64_t *next)
{
    bool active = false;
    if (world.has_faults && one_in(world.fault_odds))
        harm(&world.rails[below(world.rail_count)]);
    for (unsigned at = 0; at < world.rail_count; at++) {
        struct rail *rail = &world.rails[at];
        for (unsigned side = 0; side < 2; side++)
            active |= rail->ends[side].link && step_end(rail, side, next);
        if (rail->ends[0].link || rail->ends[1].link ||
            session_end_status(world.sides[0].session) ||
            session_end_status(world.sides[1].session))
            continue;
        *next = smaller(*next, rail->returns_at);
        if (world.now >= rail->returns_at)
            connect_rail(rail);
    }
    return active;
}

bool rails_are_gone(void)
{
    for (unsigned at = 0; at < world.rail_count; at++)
        if (world.rails[at].ends[0].link || world.rails[at].ends[1].link)
            return false;
    return true;
}
