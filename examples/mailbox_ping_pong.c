/* Stands in for a GPU kernel: once it has mapped its mailbox, it plays with no system call.
 * Usage: mailbox_ping_pong PATH ping|pong ROUNDS */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "aiotbrdma_mailbox.h"

enum { WORDS = 8 };

static void give_up(const char *reason)
{
    fprintf(stderr, "%s\n", reason);
    exit(1);
}

static void serve(struct tbr_mailbox_header *box, uint64_t stroke)
{
    uint64_t *ball;
    while (!(ball = tbr_mailbox_reserve(box)))
        if (tbr_mailbox_has_ended(box))
            give_up("the mailbox has ended");
    for (uint64_t at = 0; at < WORDS; at++)
        ball[at] = stroke * WORDS + at;
    tbr_mailbox_post(box, stroke, WORDS * sizeof *ball);
}

static void await(struct tbr_mailbox_header *box, uint64_t stroke)
{
    const uint64_t *ball;
    uint64_t tag, nbytes;
    /* A letter may have come just before the end. */
    while (!(ball = tbr_mailbox_peek(box, &tag, &nbytes)))
        if (tbr_mailbox_has_ended(box) && !tbr_mailbox_peek(box, &tag, &nbytes))
            give_up("the mailbox has ended");
    for (uint64_t at = 0; at < WORDS; at++)
        if (tag != stroke || nbytes != WORDS * sizeof *ball || ball[at] != stroke * WORDS + at)
            give_up("a wrong ball has arrived");
    tbr_mailbox_release(box);
}

int main(int count, char **arguments)
{
    int fd = count == 4 ? open(arguments[1], O_RDWR) : -1;
    struct tbr_mailbox_header *box =
        mmap(NULL, (size_t)lseek(fd, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (box == MAP_FAILED || box->magic != TBR_MAILBOX_MAGIC)
        give_up("usage: mailbox_ping_pong PATH ping|pong ROUNDS, with the path of a mailbox");
    uint64_t side = !strcmp(arguments[2], "pong"), rounds = strtoull(arguments[3], NULL, 10);
    for (uint64_t stroke = 0; stroke < 2 * rounds; stroke++) {
        if (stroke % 2 == side)
            serve(box, stroke);
        else
            await(box, stroke);
    }
    return 0;
}
