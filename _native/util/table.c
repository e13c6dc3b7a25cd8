#include "table.h"

#include <stdlib.h>

#include "util/numbers.h"

enum { SMALLEST_CAPACITY = 16 };

static size_t home_of(const struct table *table, uint64_t key)
{
    return scramble(key ^ table->seed) & (table->capacity - 1);
}

/* The entry that holds the key, or the free one where it belongs. */
static struct table_entry *probe(const struct table *table, uint64_t key)
{
    size_t at = home_of(table, key);
    while (table->entries[at].value && table->entries[at].key != key)
        at = (at + 1) & (table->capacity - 1);
    return &table->entries[at];
}

static bool resize(struct table *table, size_t capacity)
{
    struct table old = *table;
    struct table_entry *entries = calloc(capacity, sizeof *entries);
    if (!entries)
        return false;
    table->entries = entries;
    table->capacity = capacity;
    for (size_t at = 0; at < old.capacity; at++)
        if (old.entries[at].value)
            *probe(table, old.entries[at].key) = old.entries[at];
    free(old.entries);
    return true;
}

void *table_find(const struct table *table, uint64_t key)
{
    return table->count ? probe(table, key)->value : NULL;
}

bool table_insert(struct table *table, uint64_t key, void *value)
{
    if (2 * table->count >= table->capacity &&
        !resize(table, larger(2 * table->capacity, SMALLEST_CAPACITY)))
        return false;
    *probe(table, key) = (struct table_entry){key, value};
    table->count++;
    return true;
}

void table_replace(struct table *table, uint64_t key, void *value)
{
    probe(table, key)->value = value;
}

void *table_remove(struct table *table, uint64_t key)
{
    struct table_entry *entry = table->count ? probe(table, key) : NULL;
    if (!entry || !entry->value)
        return NULL;
    void *value = entry->value;
    size_t mask = table->capacity - 1, hole = (size_t)(entry - table->entries);
    /* Later entries of the same run move back, so that no tombstone is needed. */
    for (size_t at = (hole + 1) & mask; table->entries[at].value; at = (at + 1) & mask) {
        if (((at - home_of(table, table->entries[at].key)) & mask) >= ((at - hole) & mask)) {
            table->entries[hole] = table->entries[at];
            hole = at;
        }
    }
    table->entries[hole].value = NULL;
    if (--table->count < table->capacity / 16 && table->capacity > 64 * SMALLEST_CAPACITY)
        resize(table, table->capacity / 4);
    return value;
}

void table_clear(struct table *table, void (*release)(void *))
{
    for (size_t at = 0; at < table->capacity; at++)
        if (table->entries[at].value)
            release(table->entries[at].value);
    free(table->entries);
    *table = (struct table){.seed = table->seed};
}
