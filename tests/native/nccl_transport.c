/* Drives one of the network transports inside NVIDIA's libnccl, which needs no GPU.
 *
 *     nccl_transport LIBRARY OFFSET DIRECTORY send|receive check|stream
 *
 * OFFSET is that of the transport's table, which the library does not export. The two ends meet
 * through a file in the directory. The sender prints the seconds of each pass, and goes on until
 * its input ends. All data is checked. */
#include <dlfcn.h>
#include <link.h>
#include <poll.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

_Thread_local uint64_t seed, random_state;

enum { LARGEST = 4 << 20, MOST_GROUPED = 8, DEPTH = 8, STREAMED = 512 << 10, HANDLE_BYTES = 128 };
enum { ROUNDS = 24, STREAMED_ROUNDS = 512, HOST_MEMORY = 1, MEMORY_BYTES = MOST_GROUPED * LARGEST };

/* The start of ncclNet_v11_t and its successors. */
static struct transport {
    const char *name;
    int (*init)(void **context, uint64_t id, void *config, void *log, void *profile);
    int (*devices)(int *count);
    void *properties;
    int (*listen)(void *context, int device, void *handle, void **listener);
    int (*connect)(void *context, int device, void *handle, void **end, void **offload);
    int (*accept)(void *listener, void **end, void **offload);
    int (*expose)(void *end, void *memory, size_t nbytes, int type, void **key);
    void *expose_dma_buf;
    int (*conceal)(void *end, void *key);
    int (*send)(void *end, void *data, size_t nbytes, int tag, void *key, void *trace, void **op);
    int (*receive)(void *end, int count, void **data, size_t *sizes, int *tags, void **keys,
                   void **traces, void **op);
    void *flush;
    int (*test)(void *op, int *is_done, int *sizes);
    int (*close_sender)(void *end), (*close_receiver)(void *end);
} *net;

static bool sends;
static void *end, *key;
static uint8_t *memory, *pattern;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void meet(const char *directory)
{
    char handle[HANDLE_BYTES] = {0};
    void *context, *listener, *offload = NULL;
    int config[8] = {-1}, count;
    FILE *file;
    CHECK(!chdir(directory) && !net->init(&context, 1, config, NULL, NULL));
    CHECK(!net->devices(&count) && count == 1);
    if (sends) {
        while (!(file = fopen("handle", "r")))
            usleep(1000);
        CHECK(fread(handle, sizeof handle, 1, file) && !fclose(file));
    } else {
        CHECK(!net->listen(context, 0, handle, &listener) && (file = fopen("new", "w")));
        CHECK(fwrite(handle, sizeof handle, 1, file) && !fclose(file) && !rename("new", "handle"));
    }
    for (; !end; usleep(1000))
        CHECK(sends ? !net->connect(context, 0, handle, &end, &offload)
                    : !net->accept(listener, &end, &offload));
    CHECK(!net->expose(end, memory, MEMORY_BYTES, HOST_MEMORY, &key));
}

/* These two return NULL if the transport is not ready. */

static void *try_send(uint8_t *data, size_t nbytes, int tag)
{
    void *op = NULL;
    CHECK(!net->send(end, data, nbytes, tag, key, NULL, &op));
    return op;
}

static void *try_receive(uint8_t *data, size_t room, int count)
{
    void *op = NULL, *places[MOST_GROUPED], *keys[MOST_GROUPED], *traces[MOST_GROUPED] = {0};
    size_t rooms[MOST_GROUPED];
    int tags[MOST_GROUPED];
    for (int at = 0; at < count; at++)
        places[at] = data + (size_t)at * room, rooms[at] = room, tags[at] = at, keys[at] = key;
    CHECK(!net->receive(end, count, places, rooms, tags, keys, traces, &op));
    return op;
}

static bool is_done(void *op, int *sizes)
{
    int done = 0;
    CHECK(!net->test(op, &done, sizes));
    return done;
}

/* One receive of `count` parts, and its sends. Part n begins at `shift + n` in the pattern. */
static void exchange(int count, const int *sizes, size_t shift, int *arrived)
{
    void *ops[MOST_GROUPED] = {0};
    for (int at = 0; at < (sends ? count : 1); at++)
        while (!ops[at])
            ops[at] = sends ? try_send(memory + shift + at, (size_t)sizes[at], at)
                            : try_receive(memory, LARGEST, count);
    for (int at = 0; at < (sends ? count : 1); at++)
        while (!is_done(ops[at], arrived)) {
        }
}

static void check_pass(void)
{
    for (int round = 0; round < ROUNDS; round++) {
        int count = round % 2 ? 2 + (int)below(MOST_GROUPED - 1) : 1;
        int sizes[MOST_GROUPED], arrived[MOST_GROUPED];
        size_t shift = below(4096);
        for (int at = 0; at < count; at++)
            sizes[at] = at || round > 3 ? (int)below(1u << below(22)) : round < 2 ? 0 : LARGEST;
        exchange(count, sizes, shift, arrived);
        for (int at = 0; !sends && at < count; at++)
            CHECK(arrived[at] == sizes[at] &&
                  !memcmp(memory + at * LARGEST, pattern + shift + at, (size_t)sizes[at]));
    }
}

/* As a ring's steps do. The last of each slot is checked whole, and every one at its ends. */
static void stream_pass(void)
{
    void *ops[DEPTH];
    for (int posted = 0, done = 0, nbytes; done < STREAMED_ROUNDS;) {
        if (posted < STREAMED_ROUNDS && posted - done < DEPTH) {
            uint8_t *slot = memory + posted % DEPTH * STREAMED;
            ops[posted % DEPTH] =
                sends ? try_send(memory + 8 * posted, STREAMED, 0) : try_receive(slot, STREAMED, 1);
            posted += ops[posted % DEPTH] != NULL;
        }
        if (done == posted || !is_done(ops[done % DEPTH], &nbytes))
            continue;
        const uint8_t *got = memory + done % DEPTH * STREAMED, *wanted = pattern + 8 * done;
        size_t checked = ++done > STREAMED_ROUNDS - DEPTH ? STREAMED : 64;
        CHECK(sends || (nbytes == STREAMED && !memcmp(got, wanted, checked) &&
                        !memcmp(got + STREAMED - 64, wanted + STREAMED - 64, 64)));
    }
}

/* The size of one more message tells the receiver. */
static bool goes_on(void)
{
    int more = sends && !poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, 0), heard;
    exchange(1, &more, 0, &heard);
    return sends ? more : heard;
}

int main(int count, char **arguments)
{
    CHECK(count == 6);
    struct link_map *map;
    void *library = dlopen(arguments[1], RTLD_NOW);
    CHECK(library && !dlinfo(library, RTLD_DI_LINKMAP, &map));
    net = (void *)(map->l_addr + strtoul(arguments[2], NULL, 16));
    sends = !strcmp(arguments[4], "send");
    CHECK((memory = aligned_alloc(4096, MEMORY_BYTES)) && (pattern = malloc(2 * LARGEST)));
    fill_randomly(pattern, 2 * LARGEST);
    memset(memory, 0, MEMORY_BYTES);
    memcpy(memory, pattern, sends ? 2 * LARGEST : 0);
    meet(arguments[3]);
    do {
        double began = now();
        (strcmp(arguments[5], "stream") ? check_pass : stream_pass)();
        if (sends)
            dprintf(STDOUT_FILENO, "%f\n", now() - began);
    } while (goes_on());
    /* The sender's last request must not find the receiver gone. */
    if (sends)
        CHECK(!unlink("handle"));
    while (!access("handle", F_OK))
        usleep(1000);
    CHECK(!net->conceal(end, key) && !(sends ? net->close_sender : net->close_receiver)(end));
    return 0;
}
