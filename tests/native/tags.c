/* Tagged messages between two ranks, on several threads each, with calls that are given up; or from
 * a rank that sends seeded nonsense. Each buffer is freed as soon as its transfer has ended. */
#include <pthread.h>
#include <stdatomic.h>

#include "join.h"
#include "tags/tags.h"

enum { THREADS = 3, STEPS = 24, CHANNEL = 6, GROUP = 7 };

_Thread_local uint64_t seed, random_state;

struct rank {
    tbr_engine *engine;
    tbr_queue *queue;
    tbr_connection *connection;
    tbr_tags *tags;
    _Atomic uint64_t last_number;
};

struct worker {
    struct rank *rank;
    uint64_t seed;
    int64_t tag;
    bool is_second, gives_up, trusts;
};

static struct tbr_form form_of(uint64_t nbytes)
{
    return (struct tbr_form){nbytes, nbytes, {nbytes}, 1, true, "uint8"};
}

static int await(const struct worker *worker, uint64_t number)
{
    tbr_tags *tags = worker->rank->tags;
    bool sleeps = !one_in(4);
    int status;
    if (one_in(8))
        usleep((unsigned)below(3000));
    while ((status = tbr_tags_wait(tags, number, sleeps)) == TBR_PENDING)
        if (worker->gives_up && one_in(2))
            tbr_tags_cancel(tags, number, one_in(2));
    return status;
}

/* Each step sends a message and receives one. All bytes of a message are alike. */
static void *exchange(void *argument)
{
    const struct worker *worker = argument;
    struct rank *rank = worker->rank;
    seed = worker->seed;
    random_state = scramble(seed * 8 + (uint64_t)worker->tag * 2 + worker->is_second);
    for (uint64_t step = 0; step < STEPS; step++) {
        static const uint64_t sizes[] = {0, 9, 5000, TBR_EAGER_BYTES, TBR_EAGER_BYTES + 1, 700000};
        uint64_t nbytes = sizes[scramble(seed + step * 16 + (uint64_t)worker->tag) % 6];
        uint64_t send = ++rank->last_number, receive = ++rank->last_number;
        struct tbr_form form = form_of(nbytes), sent;
        uint8_t *source = malloc(nbytes + 1), *target = malloc(nbytes + 1);
        memset(source, (int)step, nbytes);
        bool is_kept = nbytes <= TBR_EAGER_BYTES && one_in(2);
        CHECK(tbr_tags_receive(rank->tags, receive, one_in(2) ? -1 : 0, worker->tag, &form,
                               is_kept ? 0 : (uintptr_t)target));
        int status = one_in(4)
                         ? TBR_PENDING
                         : tbr_tags_send_copy(rank->tags, 0, worker->tag, &form, (uintptr_t)source);
        if (status == TBR_PENDING) {
            CHECK(tbr_tags_send(rank->tags, send, 0, worker->tag, &form, (uintptr_t)source));
            status = await(worker, send);
            CHECK(tbr_tags_end(rank->tags, send, 0));
        }
        free(source);
        CHECK(!status || worker->gives_up);
        status = await(worker, receive);
        int partner = tbr_tags_report(rank->tags, receive, &sent);
        CHECK(tbr_tags_end(rank->tags, receive, (uintptr_t)target));
        CHECK(worker->gives_up || (!status && !partner && sent.nbytes == nbytes));
        for (uint64_t at = 0; !status && worker->trusts && at < sent.nbytes; at += 997)
            CHECK(target[at] == (worker->gives_up ? target[0] : step));
        free(target);
    }
    return NULL;
}

static void send_nonsense(const struct rank *rank)
{
    static struct {
        struct envelope envelope;
        uint8_t payload[TBR_EAGER_BYTES + 8];
    } message;
    for (uint64_t count = below(200), head = 0; count; count--) {
        uint64_t nbytes = one_in(20) ? random_word() : below(one_in(2) ? 10 : TBR_EAGER_BYTES);
        struct envelope *envelope = &message.envelope;
        *envelope =
            (struct envelope){(uint8_t)(1 + below(3)),     (uint8_t)below(8), .group = GROUP,
                              (int64_t)below(THREADS + 1), below(40),         random_word(),
                              .form = form_of(nbytes)};
        envelope->form.is_flat = one_in(2);
        if (one_in(20))
            ((uint8_t *)envelope)[below(sizeof *envelope)] = (uint8_t)random_word();
        uint64_t size = sizeof *envelope + (envelope->type == CARRIES ? nbytes : 0);
        size = one_in(100) || size > sizeof message ? below(sizeof message) : size;
        CHECK(tbr_post(rank->queue, rank->connection, TBR_SEND | TBR_PROMPT << 8 | CHANNEL << 16,
                       &message, size, 0, 0, 0, 1));
        for (bool has_ended = false; !has_ended;) {
            uint64_t tail = tbr_poll(rank->queue, head, NULL, TBR_POLL_LAST | TBR_POLL_SLEEP);
            if (tail == head) { /* nobody takes any more */
                tbr_connection_abort(rank->connection, TBR_ABORTED);
                continue;
            }
            while (head != tail)
                has_ended |= tbr_completions(rank->queue)[head++ % TBR_RING_ENTRIES].operation;
        }
    }
    tbr_connection_abort(rank->connection, TBR_ABORTED);
}

static void run(void)
{
    random_state = scramble(seed + 2000000);
    bool is_hostile = one_in(3), gives_up = is_hostile || one_in(2);
    struct rank ranks[2] = {0};
    for (int at = 0; at < 2; at++) {
        struct rank *rank = &ranks[at];
        CHECK((rank->engine = tbr_engine_new(2)) && (rank->queue = tbr_queue_new(rank->engine)));
        CHECK((rank->connection = tbr_connection_new(rank->queue, 0, 60 * SECOND)));
        struct tbr_partner other = {rank->connection, CHANNEL, TBR_OK};
        CHECK((at && is_hostile) || (rank->tags = tbr_tags_new(rank->engine, GROUP, &other, 1)));
    }
    for (uint64_t rails = 1 + below(3); rails; rails--)
        join_by_rail(ranks[0].connection, ranks[1].connection);
    struct worker workers[2 * THREADS];
    pthread_t threads[2 * THREADS];
    int count = is_hostile ? THREADS : 2 * THREADS;
    for (int at = 0; at < count; at++) {
        workers[at] = (struct worker){&ranks[at / THREADS], seed,     at % THREADS,
                                      at / THREADS,         gives_up, !is_hostile};
        CHECK(!pthread_create(&threads[at], NULL, exchange, &workers[at]));
    }
    if (is_hostile)
        send_nonsense(&ranks[1]);
    while (count)
        pthread_join(threads[--count], NULL);
    for (int at = 0; at < 2; at++) {
        if (ranks[at].tags)
            tbr_tags_free(ranks[at].tags);
        tbr_engine_free(ranks[at].engine);
    }
}

int main(int count, char **arguments)
{
    return run_seeds(count, arguments, run);
}
