/* Intrusive circular lists. A node that is on no list points to itself. */
#ifndef TBR_LIST_H
#define TBR_LIST_H

#include <stdbool.h>
#include <stddef.h>

struct list {
    struct list *next, *previous;
};

#define CONTAINER_OF(pointer, type, member) \
    ((type *)(void *)((char *)(pointer) - offsetof(type, member)))

/* The first entry, or NULL. */
#define LIST_FIRST(head, type, member) \
    (list_empty(head) ? NULL : CONTAINER_OF((head)->next, type, member))

/* The body may remove its own entry. A `break` goes on to the next. */
#define FOR_EACH(type, entry, head, member) \
    for (struct list *entry##_at = (head)->next, *entry##_next; \
         entry##_next = entry##_at->next, entry##_at != (head); entry##_at = entry##_next) \
        for (type *entry = CONTAINER_OF(entry##_at, type, member); entry; entry = NULL)

static inline void list_init(struct list *node)
{
    node->next = node->previous = node;
}

static inline bool list_empty(const struct list *head)
{
    return head->next == head;
}

static inline void list_remove(struct list *node)
{
    node->previous->next = node->next;
    node->next->previous = node->previous;
    list_init(node);
}

static inline void list_append(struct list *head, struct list *node)
{
    node->previous = head->previous;
    node->next = head;
    head->previous->next = node;
    head->previous = node;
}

static inline void list_append_once(struct list *head, struct list *node)
{
    if (list_empty(node))
        list_append(head, node);
}

/* Moves all of `from` to the end of `head`. */
static inline void list_splice(struct list *head, struct list *from)
{
    if (list_empty(from))
        return;
    from->next->previous = head->previous;
    head->previous->next = from->next;
    from->previous->next = head;
    head->previous = from->previous;
    list_init(from);
}

#endif
