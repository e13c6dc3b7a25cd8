/* One rank's side of a GPU, as main.py calls it. kernel.cu and shader.c each provide it. */
#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

struct rank;

/* Makes room for a mailbox to each other rank, `stride` bytes apart, and for `count` floats. */
struct rank *rank_open(unsigned number, unsigned ranks, unsigned stride, unsigned count,
                       void **mailboxes, float **data);
bool rank_all_reduce(struct rank *rank);

#ifdef __cplusplus
}
#endif
