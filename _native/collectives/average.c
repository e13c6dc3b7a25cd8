/* Averages. They are summed in their own type and divided once, so no small value is lost.
 *
 * A partial sum that outgrows the type travels in the bits of the NaNs: as a float whose exponent
 * goes on, less the last bits of its mantissa where it must reach further than twice the largest
 * number. Only such elements, and those that are not finite, take the slow way. */
#include <math.h>

#include "group.h"

enum { BLOCK_WORDS = 512, DOUBLE_MANTISSA = 52 };
/* What the NaNs' bits still have to say in a partial sum. */
enum { CODE_OF_INFINITY = 1, CODE_OF_NAN = 3 };

struct format {
    unsigned nbytes, mantissa_bits;
    uint64_t sign, infinity;
};

static const struct format FORMATS[] = {
    [TBR_FLOAT16] = {2, 10, 0x8000, 0x7c00},
    [TBR_BFLOAT16] = {2, 7, 0x8000, 0x7f80},
    [TBR_FLOAT32] = {4, 23, 0x80000000, 0x7f800000},
    [TBR_FLOAT64] = {8, 52, 0x8000000000000000, 0x7ff0000000000000},
};

/* The slow way works on doubles, scaled so that the type's infinity would be 2^512. */
union scaled {
    double value;
    uint64_t bits;
};
#define SCALED_INFINITY ((uint64_t)(1023 + 512) << DOUBLE_MANTISSA)

static unsigned bits_to_count(uint32_t count)
{
    return count > 1 ? 32 - (unsigned)__builtin_clz(count - 1) : 0;
}

/* A sum of that many terms may need that many more exponents, and the bits to tell them apart. */
static unsigned bits_given_up(uint32_t terms)
{
    return bits_to_count(bits_to_count(terms));
}

static uint64_t shift_rounding(uint64_t value, unsigned shift)
{
    return shift ? (value + (UINT64_C(1) << (shift - 1)) - 1 + (value >> shift & 1)) >> shift
                 : value;
}

static double decode(const struct format *format, uint64_t bits, uint32_t terms)
{
    uint64_t size = bits & ~format->sign, excess = size - format->infinity;
    unsigned widening = DOUBLE_MANTISSA - format->mantissa_bits;
    bool is_beyond = size >= format->infinity;
    union scaled scaled;
    if (is_beyond && excess == (terms > 1 ? CODE_OF_INFINITY : 0))
        scaled.value = INFINITY;
    else if (is_beyond && (terms == 1 || excess == CODE_OF_NAN))
        scaled.value = NAN;
    else if (size < format->infinity / 2) /* the other operand is far too large to notice it */
        scaled.value = 0;
    else
        scaled.bits =
            SCALED_INFINITY + (excess << (widening + (is_beyond ? bits_given_up(terms) : 0)));
    return bits & format->sign ? -scaled.value : scaled.value;
}

/* With one term the result is an ordinary float, and only what was not finite makes it so. */
static uint64_t encode(const struct format *format, double value, uint32_t terms)
{
    uint64_t infinity = format->infinity, codes = UINT64_C(1) << format->mantissa_bits;
    uint64_t sign = value < 0 ? format->sign : 0;
    if (isnan(value))
        return infinity | (terms > 1 ? CODE_OF_NAN : codes / 2);
    if (isinf(value))
        return sign | infinity | (terms > 1 ? CODE_OF_INFINITY : 0);
    if (value == 0)
        return 0;
    unsigned narrowing = DOUBLE_MANTISSA - format->mantissa_bits;
    uint64_t excess = (union scaled){.value = value < 0 ? -value : value}.bits - SCALED_INFINITY;
    uint64_t size = shift_rounding(excess + (infinity << narrowing), narrowing);
    if (size < infinity || terms == 1)
        return sign | smaller(size, infinity - 1);
    uint64_t code = smaller(shift_rounding(size - infinity, bits_given_up(terms)), codes - 1);
    return sign | infinity | (code == CODE_OF_INFINITY || code == CODE_OF_NAN ? 2 : code);
}

static uint64_t load(const struct format *format, const void *bytes, size_t at)
{
    uint64_t bits = 0;
    memcpy(&bits, (const uint8_t *)bytes + at, format->nbytes);
    return bits;
}

/* Adding one to an exponent of all ones carries into the sign. */
static bool are_finite(const struct format *format, const uint64_t *words, size_t count)
{
    uint64_t each = UINT64_MAX / (2 * format->sign - 1), carries = 0;
    uint64_t exponents = each * format->infinity, ones = each << format->mantissa_bits;
    for (size_t at = 0; at < count; at++)
        carries |= (words[at] & exponents) + ones;
    return !(carries & each * format->sign);
}

void average_step(const struct tbr_step *step, unsigned reduction, uint32_t ranks, uint8_t *target,
                  const uint8_t *first, const uint8_t *second)
{
    const struct format *format = &FORMATS[reduction];
    uint32_t terms = (uint32_t)step->first_terms + step->second_terms;
    uint64_t sums[BLOCK_WORDS]; /* the target may be an operand, which the slow way needs */
    for (size_t done = 0; done < step->nbytes; done += sizeof sums) {
        size_t nbytes = smaller(step->nbytes - done, sizeof sums), words = (nbytes + 7) / 8;
        sums[words - 1] = 0;
        tbr_reduce(reduction, sums, first + done, second + done, nbytes);
        if (terms == ranks)
            tbr_divide(reduction, sums, ranks, nbytes);
        bool needs_mending = !are_finite(format, sums, words);
        for (size_t at = 0; needs_mending && at < nbytes; at += format->nbytes) {
            if ((load(format, sums, at) & format->infinity) != format->infinity)
                continue;
            double sum = decode(format, load(format, first, done + at), step->first_terms) +
                         decode(format, load(format, second, done + at), step->second_terms);
            uint64_t bits =
                terms == ranks ? encode(format, sum / ranks, 1) : encode(format, sum, terms);
            memcpy((uint8_t *)sums + at, &bits, format->nbytes);
        }
        memcpy(target + done, sums, nbytes);
    }
}
