/* A hash table from 64-bit keys to pointers. The seed keeps a peer from choosing collisions. */
#ifndef TBR_TABLE_H
#define TBR_TABLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct table_entry {
    uint64_t key;
    void *value; /* NULL if the entry is free */
};

struct table {
    struct table_entry *entries;
    size_t capacity, count;
    uint64_t seed;
};

void *table_find(const struct table *table, uint64_t key);
/* The key must be new. Returns false if memory ran out. */
bool table_insert(struct table *table, uint64_t key, void *value);
/* The key must be there. */
void table_replace(struct table *table, uint64_t key, void *value);
void *table_remove(struct table *table, uint64_t key);
/* Empties the table, handing each value to `release`. */
void table_clear(struct table *table, void (*release)(void *));

#endif
