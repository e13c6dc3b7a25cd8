/* Waking a thread costs more than a small operation, so a thread that waits spins first. One rule
 * says when: each thread keeps account of what spinning has saved and cost it, and while it is
 * overdrawn it sleeps instead. */
#ifndef TBR_SPIN_H
#define TBR_SPIN_H

#include <stdbool.h>
#include <stdint.h>

/* How long a thread spins, and how long one does that has nothing else to do but sleep. */
#define SHORT_SPIN (80 * MICROSECOND)
#define LONG_SPIN (600 * MICROSECOND)

/* How long this thread may spin now. Unless that is 0, spin_end must follow. */
uint64_t spin_limit(uint64_t now, uint64_t usual);
/* Call between tries. Returns false when the time is up. */
bool spin_again(uint64_t began, uint64_t limit);
void spin_end(bool has_found);
/* Call between the tries of a wait that cannot sleep. Whoever it waits for may need this core. */
void spin_pause(uint64_t began);

#endif
