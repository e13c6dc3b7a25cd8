/* Reading a fuzzer's input. Past its end, all is zero. */
#ifndef TBR_INPUT_H
#define TBR_INPUT_H

#include <string.h>

#include "../check.h"

_Thread_local uint64_t seed, random_state;

struct input {
    const uint8_t *next;
    size_t left;
};

static inline void take_bytes(struct input *input, void *target, size_t nbytes)
{
    size_t given = smaller(nbytes, input->left);
    memset(target, 0, nbytes);
    memcpy(target, input->next, given);
    input->next += given;
    input->left -= given;
}

static inline uint8_t take_byte(struct input *input)
{
    uint8_t byte;
    take_bytes(input, &byte, 1);
    return byte;
}

/* Mostly small, since small numbers are the ones that mean something. */
static inline uint64_t take_number(struct input *input)
{
    uint64_t number = take_byte(input);
    if (number >= 0xf0)
        take_bytes(input, &number, number == 0xff ? 8 : 2);
    return number;
}

#endif
