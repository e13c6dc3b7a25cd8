/* Someone on the path of an encrypted rail, who may change, drop, repeat and insert anything. */
#include "input.h"
#include "rails/rail.h"

enum { PATH_BYTES = 1 << 19 };

static uint8_t path[PATH_BYTES], plain[1 << 17];
static size_t path_start, path_end;

static ssize_t path_write(tbr_rail *rail, const struct piece *pieces, unsigned count)
{
    (void)rail, (void)count;
    size_t nbytes = smaller(pieces->nbytes, PATH_BYTES / 2 - smaller(path_end, PATH_BYTES / 2));
    memcpy(path + path_end, pieces->data, nbytes);
    path_end += nbytes;
    return (ssize_t)nbytes;
}

static ssize_t path_read(tbr_rail *rail, const struct space *spaces, unsigned count, bool *spoiled)
{
    (void)rail, (void)count, (void)spoiled;
    size_t nbytes = smaller(spaces->nbytes, path_end - path_start);
    memcpy(spaces->data, path + path_start, nbytes);
    path_start += nbytes;
    return (ssize_t)nbytes;
}

static void path_close(tbr_rail *rail)
{
    (void)rail;
}

static void tamper(struct input *input, uint8_t how)
{
    size_t at = path_end - smaller(take_number(input), path_end - path_start);
    size_t nbytes = smaller(take_number(input), smaller(path_end - at, PATH_BYTES - path_end));
    if (how == 0) {
        take_bytes(input, path + at, smaller(nbytes, 32));
    } else if (how == 1) {
        memmove(path + at, path + at + nbytes, path_end - at - nbytes);
        path_end -= nbytes;
    } else {
        memmove(path + path_end, path + at, nbytes);
        path_end += nbytes;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t nbytes)
{
    static const uint8_t keys[2][32] = {{1}, {2}};
    struct input input = {data, nbytes};
    struct rail_kind kind = {.write = path_write,
                             .read = path_read,
                             .close = path_close,
                             .lossy = take_byte(&input) & 1};
    tbr_rail inner = {.kind = &kind};
    tbr_rail *sender = tbr_sealed_rail(&inner, keys[0], keys[1]),
             *receiver = tbr_sealed_rail(&inner, keys[1], keys[0]);
    CHECK(sender && receiver);
    /* Each write is filled with its number, so what arrives must never count down. */
    uint8_t writes = 0, latest = 0;
    path_start = path_end = 0;
    for (bool spoiled, is_full = false; input.left;) {
        uint8_t choice = take_byte(&input) % 6;
        size_t size = 1 + take_number(&input) % sizeof plain;
        if (choice < 3) {
            tamper(&input, choice);
        } else if (choice == 3 && !is_full && writes < UINT8_MAX) {
            memset(plain, ++writes, size);
            is_full = sender->kind->write(sender, &(struct piece){.data = plain, .nbytes = size},
                                          1) != (ssize_t)size;
        } else {
            ssize_t count = receiver->kind->read(
                receiver, &(struct space){.data = plain, .nbytes = size}, 1, &spoiled);
            for (ssize_t at = 0; at < count; latest = plain[at++])
                CHECK(plain[at] >= latest && plain[at] <= (kind.lossy ? writes : latest + 1));
        }
    }
    sender->kind->close(sender);
    receiver->kind->close(receiver);
    return 0;
}
