/* Encryption, as a rail around another one. The bytes travel in records, protected the way that
 * TLS 1.3 protects its own: AES-128-GCM, with the record's number in the nonce. A record is opened
 * in private memory, so nothing reaches its place before it is verified. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "os/crypto.h"
#include "rail.h"
#include "util/faults.h"
#include "util/numbers.h"

#define RECORD_BYTES (64 * KIB)
#define OVERHEAD (sizeof(struct header) + CRYPTO_TAG_BYTES)
#define BUFFER_BYTES (4 * (RECORD_BYTES + OVERHEAD))
/* A key covers at most 64 GiB, a sixth of what TLS 1.3 allows AES-GCM. */
#ifndef SMALL_LIMITS
#define EPOCH_BITS 20
#else
#define EPOCH_BITS 2
#endif
#define MARKER_LABEL UINT64_MAX
/* A record that holds only probes and acknowledgements begins this close to the end. */
#define PROBE_REACH 1024

struct header {
    uint64_t marker; /* finds the next record after a loss */
    uint64_t sequence;
    uint64_t length;
};

struct half {
    struct cipher *cipher;
    uint8_t secret[CRYPTO_SECRET_BYTES], nonce[CRYPTO_NONCE_BYTES];
    uint64_t marker, epoch, sequence;
    size_t start, end;
    uint8_t buffer[BUFFER_BYTES];
};

struct sealed_rail {
    tbr_rail rail;
    struct rail_kind kind;
    tbr_rail *inner;
    struct half out, in;
    bool owes_a_byte;
    int error;
    size_t plain_start, plain_end;
    uint8_t plain[RECORD_BYTES];
};

static struct sealed_rail *sealed_of(tbr_rail *rail)
{
    return (struct sealed_rail *)(void *)rail;
}

static bool begin_record(struct half *half, const struct header *header)
{
    uint8_t bytes[CRYPTO_SECRET_BYTES];
    if (header->sequence >> EPOCH_BITS != half->epoch) {
        if (!crypto_derive(half->secret, header->sequence >> EPOCH_BITS, bytes) ||
            !cipher_set_key(half->cipher, bytes))
            return false;
        half->epoch = header->sequence >> EPOCH_BITS;
        memcpy(half->nonce, bytes + CRYPTO_KEY_BYTES, CRYPTO_NONCE_BYTES);
    }
    memcpy(bytes, half->nonce, CRYPTO_NONCE_BYTES);
    for (unsigned at = 0; at < 8; at++)
        bytes[CRYPTO_NONCE_BYTES - 1 - at] ^= (uint8_t)(header->sequence >> 8 * at);
    return cipher_begin(half->cipher, bytes, header, sizeof *header);
}

/* ---- Writing ---- */

struct cursor {
    const struct piece *piece;
    size_t within, left;
};

static bool seal_record(struct half *out, struct cursor *cursor)
{
    struct header header = {out->marker, out->sequence++, smaller(cursor->left, RECORD_BYTES)};
    uint8_t *next = out->buffer + out->end + sizeof header;
    memcpy(out->buffer + out->end, &header, sizeof header);
    out->end += OVERHEAD + header.length;
    cursor->left -= header.length;
    bool works = begin_record(out, &header);
    for (size_t left = header.length; left && works;) {
        if (cursor->within == cursor->piece->nbytes)
            *cursor = (struct cursor){cursor->piece + 1, 0, cursor->left};
        size_t nbytes = smaller(left, cursor->piece->nbytes - cursor->within);
        works = cipher_run(out->cipher, next, cursor->piece->data + cursor->within, nbytes);
        next += nbytes;
        cursor->within += nbytes;
        left -= nbytes;
    }
    return works && cipher_seal(out->cipher, next);
}

static bool try_seal_record(struct half *out, struct cursor *cursor, bool *works)
{
    TRY_ACCESS(*works = seal_record(out, cursor));
}

/* Returns a negative errno, or how much is left. */
static ssize_t drain(struct sealed_rail *sealed)
{
    struct half *out = &sealed->out;
    if (out->start == out->end)
        return 0;
    struct piece piece = {.data = out->buffer + out->start, .nbytes = out->end - out->start};
    ssize_t written = sealed->inner->kind->write(sealed->inner, &piece, 1);
    if (written < 0)
        return written;
    out->start += (size_t)written;
    if (out->start == out->end)
        out->start = out->end = 0;
    return (ssize_t)(out->end - out->start);
}

/* While sealed bytes wait here, the last one is not counted, so that the engine comes back. */
static ssize_t sealed_write(tbr_rail *rail, const struct piece *pieces, unsigned count)
{
    struct sealed_rail *sealed = sealed_of(rail);
    size_t total = 0;
    for (unsigned at = 0; at < count; at++)
        total += pieces[at].nbytes;
    struct cursor cursor = {pieces, sealed->owes_a_byte, total - sealed->owes_a_byte};
    ssize_t waiting;
    while (!(waiting = drain(sealed)) && cursor.left) {
        for (bool works; cursor.left && sealed->out.end < BUFFER_BYTES / 2 + OVERHEAD;) {
            if (!try_seal_record(&sealed->out, &cursor, &works))
                return -EFAULT;
            if (!works)
                return -EIO;
        }
    }
    sealed->owes_a_byte = waiting > 0;
    return waiting < 0 ? waiting : (ssize_t)(total - cursor.left - sealed->owes_a_byte);
}

/* ---- Reading ---- */

static bool skip_to_marker(struct half *in, size_t from)
{
    const uint8_t *found =
        memmem(in->buffer + from, in->end - from, &in->marker, sizeof in->marker);
    if (found)
        in->start = (size_t)(found - in->buffer);
    return found != NULL;
}

static bool open_record(struct sealed_rail *sealed, const struct header *header)
{
    struct half *in = &sealed->in;
    uint8_t *body = in->buffer + in->start + sizeof *header;
    if (!begin_record(in, header) || !cipher_run(in->cipher, sealed->plain, body, header->length) ||
        !cipher_verify(in->cipher, body + header->length))
        return false;
    in->sequence = header->sequence + 1;
    in->start += OVERHEAD + header->length;
    sealed->plain_start = 0;
    sealed->plain_end = header->length;
    return true;
}

/* Returns false when it needs more bytes, or has set the error. */
static bool take_record(struct sealed_rail *sealed)
{
    struct half *in = &sealed->in;
    struct header header;
    bool lossy = sealed->kind.lossy;
    if (in->end - in->start < sizeof header)
        return false;
    memcpy(&header, in->buffer + in->start, sizeof header);
    bool plausible = header.marker == in->marker && header.length <= RECORD_BYTES &&
                     (lossy ? header.sequence >= in->sequence : header.sequence == in->sequence);
    if (plausible && in->end - in->start < OVERHEAD + header.length)
        return lossy &&
               skip_to_marker(in, larger(in->start + 1, in->end - smaller(in->end, PROBE_REACH)));
    if (plausible && open_record(sealed, &header))
        return true;
    if (!lossy)
        sealed->error = EBADMSG;
    else if (!skip_to_marker(in, in->start + 1))
        in->start = in->end - (sizeof in->marker - 1);
    return lossy;
}

static bool read_more(struct sealed_rail *sealed)
{
    struct half *in = &sealed->in;
    if (in->start == in->end || BUFFER_BYTES - in->start < RECORD_BYTES + OVERHEAD) {
        memmove(in->buffer, in->buffer + in->start, in->end - in->start);
        in->end -= in->start;
        in->start = 0;
    }
    struct space space = {.data = in->buffer + in->end, .nbytes = BUFFER_BYTES - in->end};
    bool spoiled = false;
    ssize_t count = sealed->inner->kind->read(sealed->inner, &space, 1, &spoiled);
    if (count < 0)
        sealed->error = (int)-count;
    else
        in->end += (size_t)count;
    return count > 0;
}

static bool find_plaintext(struct sealed_rail *sealed, bool may_read)
{
    while (sealed->plain_start == sealed->plain_end)
        if (sealed->error ||
            (!take_record(sealed) && (sealed->error || !may_read || !read_more(sealed))))
            return false;
    return true;
}

static ssize_t sealed_read(tbr_rail *rail, const struct space *spaces, unsigned count,
                           bool *spoiled)
{
    (void)spoiled;
    struct sealed_rail *sealed = sealed_of(rail);
    size_t total = 0, within = 0;
    while (count && find_plaintext(sealed, !total)) {
        size_t nbytes = smaller(spaces->nbytes - within, sealed->plain_end - sealed->plain_start);
        if (spaces->data &&
            !try_copy(spaces->data + within, sealed->plain + sealed->plain_start, nbytes)) {
            rail->holds_input = true;
            return total ? (ssize_t)total : -EFAULT;
        }
        sealed->plain_start += nbytes;
        total += nbytes;
        within += nbytes;
        if (within == spaces->nbytes) {
            spaces++;
            count--;
            within = 0;
        }
    }
    rail->holds_input =
        find_plaintext(sealed, false) || sealed->error || sealed->inner->holds_input;
    return total || !sealed->error ? (ssize_t)total : -sealed->error;
}

static bool sealed_is_readable(tbr_rail *rail)
{
    tbr_rail *inner = sealed_of(rail)->inner;
    return rail->holds_input || inner->kind->is_readable(inner);
}

/* ---- Opening and closing ---- */

static void sealed_set_sleeping(tbr_rail *rail, bool is_sleeping)
{
    sealed_of(rail)->inner->kind->set_sleeping(sealed_of(rail)->inner, is_sleeping);
}

static void sealed_answer(tbr_rail *rail)
{
    sealed_of(rail)->inner->kind->answer(sealed_of(rail)->inner);
}

static void sealed_close(tbr_rail *rail)
{
    struct sealed_rail *sealed = sealed_of(rail);
    sealed->inner->kind->close(sealed->inner);
    cipher_free(sealed->out.cipher);
    cipher_free(sealed->in.cipher);
    explicit_bzero(sealed->out.secret, CRYPTO_SECRET_BYTES);
    explicit_bzero(sealed->in.secret, CRYPTO_SECRET_BYTES);
    free(sealed);
}

static bool half_init(struct half *half, const uint8_t *secret, bool encrypts)
{
    uint8_t derived[CRYPTO_SECRET_BYTES];
    memcpy(half->secret, secret, CRYPTO_SECRET_BYTES);
    half->epoch = UINT64_MAX;
    if (!(half->cipher = cipher_new(encrypts)) || !crypto_derive(secret, MARKER_LABEL, derived))
        return false;
    memcpy(&half->marker, derived, sizeof half->marker);
    return true;
}

bool tbr_can_encrypt(void)
{
    return crypto_load();
}

tbr_rail *tbr_sealed_rail(tbr_rail *inner, const uint8_t *key_out, const uint8_t *key_in)
{
    struct sealed_rail *sealed = calloc(1, sizeof *sealed);
    if (!sealed) {
        inner->kind->close(inner);
        return NULL;
    }
    sealed->inner = inner;
    sealed->rail.kind = &sealed->kind;
    sealed->rail.fd = inner->fd;
    sealed->rail.ring_frames = inner->ring_frames;
    sealed->kind = *inner->kind;
    sealed->kind.write = sealed_write;
    sealed->kind.read = sealed_read;
    sealed->kind.is_readable = sealed_is_readable;
    sealed->kind.close = sealed_close;
    sealed->kind.least_row_bytes = 0;
    sealed->kind.recall = NULL;
    sealed->kind.forget = NULL;
    sealed->kind.tidy = NULL;
    sealed->kind.set_sleeping = inner->kind->set_sleeping ? sealed_set_sleeping : NULL;
    sealed->kind.answer = inner->kind->answer ? sealed_answer : NULL;
    if (crypto_load() && half_init(&sealed->out, key_out, true) &&
        half_init(&sealed->in, key_in, false))
        return &sealed->rail;
    sealed_close(&sealed->rail);
    errno = ENOTSUP;
    return NULL;
}
