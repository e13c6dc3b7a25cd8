/* A peer that has the secret and sends anything, while this end posts operations of its own. */
#include "core/core.h"
#include "core/wire.h"
#include "input.h"

enum {
    REGION_BYTES = 512,
    LINKS = 2,
    MAX_PAYLOAD = 2048,
    READ_ONLY = 1,
    IN_PARTS = 2,
    PART_BYTES = 100
};

/* Keys 0 and 1 are plain. Key 2 lies behind gate 1, in three parts with a gap after the second. */
static struct region regions[3], parts[3];
static struct op *pending[8];

static const struct region *find_region(void *context, uint64_t key)
{
    (void)context;
    return key < 3 && regions[key].nbytes ? &regions[key] : NULL;
}

static void report(void *context, struct op *op)
{
    (void)context;
    CHECK(pending[op->request.user_data] == op);
}

static void guard(void *context, const void *address, bool held)
{
    (void)context, (void)address, (void)held;
}

static void reap(void)
{
    for (size_t at = 0; at < 8; at++) {
        if (pending[at] && pending[at]->reported) {
            free(pending[at]->body == pending[at]->request.local ? NULL
                                                                 : pending[at]->request.local);
            op_release(pending[at]);
            pending[at] = NULL;
        }
    }
}

static void post_or_cancel(struct session *session, struct input *input, uint64_t now)
{
    uint8_t choice = take_byte(input), index = choice % 8, opcode = choice / 8 % 8;
    if (pending[index]) {
        session_cancel(session, pending[index], now);
        return;
    }
    bool is_atomic = opcode == TBR_FETCH_ADD || opcode == TBR_COMPARE_SWAP;
    uint64_t nbytes = take_number(input) % 4096;
    pending[index] = op_new(&(struct tbr_request){.opcode = opcode,
                                                  .flags = choice >> 6,
                                                  .user_data = index,
                                                  .local = is_atomic ? NULL : calloc(1, nbytes),
                                                  .nbytes = nbytes});
    session_post(session, pending[index], now);
}

static size_t make_frame(struct input *input, uint8_t *bytes)
{
    struct frame frame = {.magic = FRAME_MAGIC};
    take_bytes(input, &frame.type, 4);
    frame.after = (uint16_t)take_number(input);
    frame.length = (uint32_t)take_number(input);
    frame.lane = (uint32_t)take_number(input);
    frame.sequence = take_number(input);
    frame.key = take_number(input);
    frame.key |= (uint64_t)(frame.key == IN_PARTS) << 32;
    frame.offset = take_number(input);
    frame.size = take_number(input);
    size_t nbytes = smaller(frame.length, MAX_PAYLOAD), given = smaller(nbytes, 32);
    memset(bytes + sizeof frame, 0, nbytes);
    take_bytes(input, bytes + sizeof frame, given);
    frame.payload_crc = crc32c(0, bytes + sizeof frame, nbytes) + (frame.flags >> 7);
    frame.header_crc = frame_crc(&frame, 0);
    memcpy(bytes, &frame, sizeof frame);
    return sizeof frame + nbytes;
}

static void feed(struct session *session, struct link *link, const uint8_t *bytes, size_t left,
                 uint64_t now)
{
    while (left && !link_is_done(link) && !session_end_status(session)) {
        struct space spaces[2];
        link_expect(link, spaces);
        size_t nbytes = smaller(spaces[0].nbytes, left);
        CHECK(nbytes);
        if (spaces[0].data)
            space_store(spaces, 0, bytes, nbytes);
        link_digest(link, nbytes, false);
        link_received(link, nbytes, now);
        for (; link_place_held(link); link_finish_held(link))
            link_store_held(link);
        bytes += nbytes;
        left -= nbytes;
    }
}

static void drain(struct link *link, size_t room, uint64_t now)
{
    if (!link_has_output(link) || !link_fill(link, now))
        return;
    unsigned count;
    size_t total = 0;
    for (const struct piece *piece = link_seal(link, &count); count--; piece++) {
        crc32c(0, piece->data, piece->nbytes);
        total += piece->nbytes;
    }
    link_sent(link, smaller(total, room), now);
}

static void step(struct session *session, struct link **links, struct input *input, uint64_t *now)
{
    static uint8_t bytes[sizeof(struct frame) + MAX_PAYLOAD];
    uint8_t choice = take_byte(input), action = choice / LINKS % 16;
    struct link *link = links[choice % LINKS];
    if (action < 8) {
        size_t nbytes = make_frame(input, bytes);
        feed(session, link, bytes, action ? nbytes : smaller(nbytes, take_byte(input)), *now);
    } else if (action == 8) {
        size_t nbytes = take_byte(input);
        take_bytes(input, bytes, nbytes);
        feed(session, link, bytes, nbytes, *now);
    } else if (action < 11) {
        post_or_cancel(session, input, *now);
    } else if (action < 14) {
        drain(link, action == 11 ? take_byte(input) : SIZE_MAX, *now);
    } else if (action == 14) {
        session_tick(session, *now += take_byte(input) * MILLISECOND);
    } else if (choice >> 7) {
        session_close(session, *now);
    } else {
        session_forget_region(session, &regions[0]);
        free(regions[0].memory);
        regions[0] = (struct region){0};
        session_remove_gate(session, 1);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t nbytes)
{
    struct input input = {data, nbytes};
    uint64_t now = SECOND;
    for (unsigned key = 0; key < 2; key++)
        regions[key] = (struct region){key,
                                       calloc(1, REGION_BYTES),
                                       REGION_BYTES,
                                       0,
                                       key == READ_ONLY ? TBR_MAY_READ : 7,
                                       NULL,
                                       0};
    struct session *session =
        session_new(&(struct session_host){NULL, find_region, report, guard}, SECOND, 1, now);
    struct region *list[] = {parts, parts + 1, parts + 2};
    for (unsigned at = 0; at < 3; at++)
        parts[at] = (struct region){.memory = calloc(1, PART_BYTES),
                                    .nbytes = PART_BYTES,
                                    .origin = at * PART_BYTES + at / 2};
    regions[IN_PARTS] = (struct region){
        IN_PARTS, NULL, REGION_BYTES, 0, 7 | TBR_BEHIND_GATES | TBR_IN_PARTS, list, 3};
    session_open_gate(session, 1, 0, 7);
    struct link *links[LINKS];
    for (unsigned at = 0; at < LINKS; at++)
        links[at] = link_new(
            session,
            &(struct link_traits){.options.checksum = at, .lossy = at, .least_row_bytes = !at},
            now);
    while (input.left && !session_end_status(session)) {
        step(session, links, &input, &now);
        reap();
    }
    session_fail(session, TBR_ABORTED);
    session_finish(session, now);
    for (unsigned at = 0; at < LINKS; at++)
        link_free(links[at], now);
    reap();
    for (size_t at = 0; at < 8; at++)
        CHECK(!pending[at]);
    session_free(session);
    CHECK(!memcmp(regions[READ_ONLY].memory, (uint8_t[REGION_BYTES]){0}, REGION_BYTES));
    free(regions[0].memory);
    free(regions[1].memory);
    for (unsigned at = 0; at < 3; at++)
        free(parts[at].memory);
    return 0;
}
