/* Letting a message's acknowledgement wait for the reply. Together they cost one system call, and
 * wake the peer once. But a reply that does not come delays the peer's send, so a caller must first
 * have shown that it replies. */
#include "engine.h"

/* A post this soon after a message is its reply. Python on a slow core needs half of it. */
#define REPLY_TIME (250 * MICROSECOND)
#define REPLIES_FOR_TRUST 2
#define REPLIES_AFTER_DELAY 64

/* Defers acks if the caller tends to reply. It has read a message, and returns with the lease. */
void replies_note_message(tbr_connection *connection)
{
    connection->message_at = os_now();
    connection->defers_acks = !connection->replies_needed;
    session_defer_acks(connection->session, connection->defers_acks);
}

void replies_stop_waiting(tbr_connection *connection, bool was_late)
{
    if (!connection->defers_acks)
        return;
    connection->defers_acks = false;
    connection->replies_needed = was_late ? REPLIES_AFTER_DELAY : REPLIES_FOR_TRUST;
    if (connection->session)
        session_defer_acks(connection->session, false);
}

void replies_note_post(tbr_connection *connection, uint64_t now)
{
    if (!connection->message_at)
        return;
    bool is_reply = now < connection->message_at + REPLY_TIME, has_waited = connection->defers_acks;
    connection->message_at = 0;
    replies_stop_waiting(connection, true);
    if (is_reply && connection->replies_needed)
        connection->replies_needed = has_waited ? 0 : connection->replies_needed - 1;
}
