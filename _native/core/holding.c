/* The peer's stripes that came before their predecessors, and wait here for their turn. */
#include "session.h"

/* Returns NULL, and ends the session, if the peer exceeds the bound or memory ran out. */
struct held *held_new(struct session *session, const struct frame *frame)
{
    if (frame_held_bytes(frame) > HELD_BYTES - session->holding_bytes) {
        session_fail(session, TBR_PEER_FAULTY);
        return NULL;
    }
    struct held *held = spares_take(&session->spares, sizeof *held + frame->length);
    if (!held) {
        session_fail(session, TBR_NO_MEMORY);
        return NULL;
    }
    *held = (struct held){.session = session, .frame = *frame};
    session->holding_bytes += frame_held_bytes(frame);
    return held;
}

void held_free(struct held *held)
{
    if (held)
        held->session->holding_bytes -= frame_held_bytes(&held->frame);
    spares_give_back(held);
}

/* Files a stripe that has arrived whole under its predecessor's receipt. */
void held_keep(struct held *held)
{
    const struct frame *frame = &held->frame;
    struct receipt *before = receipt_of(held->session, frame->sequence - frame->after);
    held->next = before->successors;
    before->successors = held;
}

/* Moves the stripes that waited for this one to the list `due`. */
void held_release(struct session *session, uint64_t sequence, struct held **due)
{
    struct held **place = &receipt_of(session, sequence)->successors;
    for (struct held *held; (held = *place);) {
        if (held->frame.sequence - held->frame.after != sequence) {
            place = &held->next;
            continue;
        }
        *place = held->next;
        held->next = *due;
        *due = held;
    }
}

void held_free_all(struct session *session)
{
    for (struct receipt *receipt = session->receipts; session->holding_bytes; receipt++) {
        assert(receipt < session->receipts + RECEIPTS);
        for (struct held *held; (held = receipt->successors); held_free(held))
            receipt->successors = held->next;
    }
}
