/* A shm peer that scribbles on the counters and loans that the two share. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "input.h"
#include "rails/rail.h"

enum { CONTROL_WORDS = 8192 / 8, LARGEST = 1 << 18, NO_SUCH_PROCESS = 0x7fffffff };

static int sockets[2], memory;
static uint64_t *shared;

int LLVMFuzzerInitialize(void)
{
    memory = memfd_create("rail", MFD_ALLOW_SEALING);
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) && !ftruncate(memory, TBR_SHM_BYTES) &&
          !fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK));
    shared = mmap(NULL, TBR_SHM_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t nbytes)
{
    struct input input = {data, nbytes};
    uint64_t *halves[] = {shared, shared + TBR_SHM_BYTES / 2 / 8};
    memset(halves[0], 0, 8 * CONTROL_WORDS);
    memset(halves[1], 0, 8 * CONTROL_WORDS);
    tbr_rail *rail = tbr_shm_rail(sockets[0], memory, true, NO_SUCH_PROCESS);
    CHECK(rail);
    while (input.left) {
        uint8_t choice = take_byte(&input) % 8;
        uint64_t number = take_number(&input);
        size_t size = 1 + number % LARGEST;
        uint8_t *buffer = malloc(size);
        bool spoiled = false;
        if (choice < 4)
            halves[choice % 2][number % CONTROL_WORDS] = take_number(&input);
        else if (choice < 6)
            CHECK(rail->kind->write(rail,
                                    &(struct piece){.data = buffer,
                                                    .nbytes = size,
                                                    .extent.owner = choice % 2 ? buffer : NULL},
                                    1) <= (ssize_t)size);
        else if (choice == 6)
            CHECK(rail->kind->read(rail, &(struct space){.data = buffer, .nbytes = size}, 1,
                                   &spoiled) <= (ssize_t)size);
        else
            rail->kind->recall(rail, NULL, SIZE_MAX);
        free(buffer);
    }
    rail->kind->close(rail);
    return 0;
}
