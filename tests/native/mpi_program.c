/* For two ranks of any MPI, with all data checked. It tries messages, collectives and a window.
 * With a number of seconds it then streams large messages, and prints the time of one. */
#include <mpi.h>
#include <string.h>

#include "check.h"

_Thread_local uint64_t seed, random_state;

enum { LARGEST = 64 << 20, NUMBERS = 1 << 18 };

static int rank;
static uint8_t *pattern, *memory;

static void exchange(void)
{
    for (int nbytes = 0; nbytes <= LARGEST / 4; nbytes = 3 * nbytes + 1) {
        MPI_Sendrecv(pattern + rank, nbytes, MPI_BYTE, !rank, 0, memory, nbytes, MPI_BYTE, !rank, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        CHECK(!memcmp(memory, pattern + !rank, (size_t)nbytes));
    }
    int *numbers = (int *)(void *)memory;
    for (int at = 0; at < NUMBERS; at++)
        numbers[at] = at + rank;
    MPI_Allreduce(MPI_IN_PLACE, numbers, NUMBERS, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    for (int at = 0; at < NUMBERS; at++)
        CHECK(numbers[at] == 2 * at + 1);
    MPI_Win window;
    MPI_Win_create(memory, NUMBERS, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(pattern + rank, NUMBERS, MPI_BYTE, !rank, 0, NUMBERS, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    CHECK(!memcmp(memory, pattern + !rank, NUMBERS));
    MPI_Win_free(&window);
}

static void stream(double seconds)
{
    double began = 0;
    int count = -1;
    for (int more = 1; more; count++) {
        if (rank)
            MPI_Recv(memory, LARGEST, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        else
            MPI_Send(pattern + count + 1, LARGEST, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        began = count < 0 ? MPI_Wtime() : began;
        more = MPI_Wtime() - began < seconds;
        MPI_Bcast(&more, 1, MPI_INT, 1, MPI_COMM_WORLD);
    }
    if (rank)
        CHECK(!memcmp(memory, pattern + count, LARGEST));
    else
        printf("%f\n", (MPI_Wtime() - began) / count);
}

int main(int count, char **arguments)
{
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    CHECK((pattern = malloc(LARGEST + MIB)) && (memory = malloc(LARGEST)));
    fill_randomly(pattern, LARGEST + MIB);
    exchange();
    if (count > 1)
        stream(atof(arguments[1]));
    MPI_Finalize();
    return 0;
}
