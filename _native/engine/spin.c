/* Waking a thread costs more than a small operation, so threads spin briefly, while that pays. */
#include "engine.h"

enum { FREE_FAILURES = 2, LARGEST_PENALTY = 8 };

bool spin_is_worthwhile(struct spin_record *record)
{
    if (!record->skips)
        return true;
    record->skips--;
    return false;
}

void spin_record(struct spin_record *record, bool paid)
{
    if (paid) {
        record->penalty /= 2;
        return;
    }
    record->penalty += record->penalty < LARGEST_PENALTY;
    record->skips = record->penalty > FREE_FAILURES ? 1u << (record->penalty - FREE_FAILURES) : 0;
}

bool spin_again(uint64_t began, uint64_t limit)
{
    return os_pause(began) < limit;
}
