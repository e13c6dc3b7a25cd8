/* The loops are written once, and compiled twice: for the vector unit, and for any CPU.
 * CPUs differ in which NaN comes out of an operation, so every NaN is replaced by one. */
#include "reduce.h"

#include <string.h>

#include "aiotbrdma.h"
#include "util/numbers.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#define VECTORS __attribute__((target("avx2,f16c")))
#elif defined(__aarch64__)
#include <arm_neon.h>
#include <sys/auxv.h>
#define VECTORS
#endif

#define INLINE static inline __attribute__((always_inline))
enum { ELEMENT_MASK = 15, OPERATOR_MASK = 48, BLOCK = 512 };

/* The target may be an operand, but each element stands alone. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#pragma clang diagnostic ignored "-Wpass-failed"
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#define EACH(type, formula) \
    INDEPENDENT \
    for (size_t at = 0; at + sizeof(type) <= nbytes; at += sizeof(type)) { \
        type a, b; \
        memcpy(&a, first + at, sizeof a); \
        memcpy(&b, second + at, sizeof b); \
        a = (type)(formula); \
        memcpy(target + at, &a, sizeof a); \
    }

/* `wrapping` is an unsigned type in which sums and products may overflow. */
#define INTEGER_LOOPS(name, type, wrapping) \
    INLINE void name(unsigned op, uint8_t *target, const uint8_t *first, const uint8_t *second, \
                     size_t nbytes) \
    { \
        if (op == TBR_SUM) \
            EACH(type, (wrapping)a + (wrapping)b) \
        else if (op == TBR_PRODUCT) \
            EACH(type, (wrapping)a * (wrapping)b) \
        else if (op == TBR_MINIMUM) \
            EACH(type, b < a ? b : a) \
        else \
            EACH(type, b > a ? b : a) \
    }

#define FLOAT_LOOPS(name, type) \
    INLINE type name##_or_nan(type value, type other) \
    { \
        return __builtin_isunordered(value, other) ? (type)__builtin_nan("") : value; \
    } \
    INLINE void name(unsigned op, uint8_t *target, const uint8_t *first, const uint8_t *second, \
                     size_t nbytes) \
    { \
        if (op == TBR_SUM) \
            EACH(type, name##_or_nan(a + b, b)) \
        else if (op == TBR_PRODUCT) \
            EACH(type, name##_or_nan(a * b, b)) \
        else if (op == TBR_MINIMUM) \
            EACH(type, name##_or_nan(b < a ? b : a, b)) \
        else \
            EACH(type, name##_or_nan(b > a ? b : a, b)) \
    }

INLINE void bits(unsigned op, uint8_t *target, const uint8_t *first, const uint8_t *second,
                 size_t nbytes)
{
    if (op == TBR_AND)
        EACH(uint8_t, a &b)
    else if (op == TBR_OR)
        EACH(uint8_t, a | b)
    else
        EACH(uint8_t, a ^ b)
}

INTEGER_LOOPS(int8s, int8_t, uint32_t)
INTEGER_LOOPS(int16s, int16_t, uint32_t)
INTEGER_LOOPS(int32s, int32_t, uint32_t)
INTEGER_LOOPS(int64s, int64_t, uint64_t)
INTEGER_LOOPS(uint8s, uint8_t, uint32_t)
INTEGER_LOOPS(uint16s, uint16_t, uint32_t)
INTEGER_LOOPS(uint32s, uint32_t, uint32_t)
INTEGER_LOOPS(uint64s, uint64_t, uint64_t)
FLOAT_LOOPS(floats, float)
FLOAT_LOOPS(doubles, double)

/* ---- 16-bit floats are widened, combined as floats, and rounded to the nearest even. ---- */

typedef void widener(float *restrict wide, const uint8_t *restrict narrow, size_t count);
typedef void narrower(uint8_t *restrict narrow, const float *restrict wide, size_t count);

INLINE float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE uint32_t load_16(const uint8_t *bytes, size_t index)
{
    uint16_t value;
    memcpy(&value, bytes + 2 * index, sizeof value);
    return value;
}

INLINE void store_16(uint8_t *bytes, size_t index, uint32_t value)
{
    memcpy(bytes + 2 * index, &(uint16_t){(uint16_t)value}, sizeof(uint16_t));
}

INLINE uint32_t shift_rounding(uint32_t value, unsigned shift)
{
    return (value + (1u << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

INLINE void widen_brain(float *restrict wide, const uint8_t *restrict narrow, size_t count)
{
    for (size_t at = 0; at < count; at++)
        wide[at] = float_of(load_16(narrow, at) << 16);
}

INLINE void narrow_brain(uint8_t *restrict narrow, const float *restrict wide, size_t count)
{
    for (size_t at = 0; at < count; at++)
        store_16(narrow, at, shift_rounding(bits_of(wide[at]), 16));
}

static void widen_half(float *restrict wide, const uint8_t *restrict narrow, size_t count)
{
    for (size_t at = 0; at < count; at++) {
        uint32_t half = load_16(narrow, at), size = half & 0x7fff;
        uint32_t bits = size < 0x400    ? bits_of((float)size * 0x1p-24f)
                        : size < 0x7c00 ? (size << 13) + ((127 - 15) << 23)
                                        : size << 13 | 0x7f800000;
        wide[at] = float_of(bits | (half & 0x8000) << 16);
    }
}

static void narrow_half(uint8_t *restrict narrow, const float *restrict wide, size_t count)
{
    for (size_t at = 0; at < count; at++) {
        uint32_t bits = bits_of(wide[at]), size = bits & 0x7fffffff, exponent = size >> 23, half;
        if (size > 0x7f800000)
            half = 0x7e00;
        else if (exponent > 127 - 15)
            half = (uint32_t)smaller(shift_rounding(size - ((127 - 15) << 23), 13), 0x7c00);
        else
            half =
                shift_rounding((size & 0x7fffff) | 0x800000, (unsigned)smaller(126 - exponent, 26));
        store_16(narrow, at, half | (bits >> 16 & 0x8000));
    }
}

INLINE void sixteens(unsigned op, uint8_t *target, const uint8_t *first, const uint8_t *second,
                     size_t nbytes, widener widen, narrower narrow)
{
    float a[BLOCK], b[BLOCK];
    for (size_t done = 0; done < nbytes; done += 2 * BLOCK) {
        size_t count = smaller((nbytes - done) / 2, BLOCK);
        widen(a, first + done, count);
        widen(b, second + done, count);
        floats(op, (uint8_t *)a, (const uint8_t *)a, (const uint8_t *)b, count * sizeof(float));
        narrow(target + done, a, count);
    }
}

INLINE void divide(unsigned reduction, uint8_t *target, uint32_t divisor, size_t nbytes,
                   widener widen, narrower narrow)
{
    const uint8_t *first = target, *second = target;
    unsigned element = reduction & ELEMENT_MASK;
    if (element == TBR_FLOAT32) {
        EACH(float, a / (float)divisor)
    } else if (element == TBR_FLOAT64) {
        EACH(double, a / divisor)
    }
    float wide[BLOCK];
    for (size_t done = 0; element < TBR_FLOAT32 && done < nbytes; done += 2 * BLOCK) {
        size_t count = smaller((nbytes - done) / 2, BLOCK);
        if (element == TBR_FLOAT16)
            widen(wide, target + done, count);
        else
            widen_brain(wide, target + done, count);
        for (size_t at = 0; at < count; at++)
            wide[at] /= (float)divisor;
        if (element == TBR_FLOAT16)
            narrow(target + done, wide, count);
        else
            narrow_brain(target + done, wide, count);
    }
}

INLINE void any_type(unsigned reduction, uint8_t *target, const uint8_t *first,
                     const uint8_t *second, size_t nbytes, widener widen, narrower narrow)
{
    unsigned op = reduction & OPERATOR_MASK;
    if (reduction >= TBR_AND) {
        bits(reduction, target, first, second, nbytes);
        return;
    }
#define CASE(element, loops) \
    case element: \
        loops(op, target, first, second, nbytes); \
        break
    switch (reduction & ELEMENT_MASK) {
        CASE(TBR_INT8, int8s);
        CASE(TBR_INT16, int16s);
        CASE(TBR_INT32, int32s);
        CASE(TBR_INT64, int64s);
        CASE(TBR_UINT8, uint8s);
        CASE(TBR_UINT16, uint16s);
        CASE(TBR_UINT32, uint32s);
        CASE(TBR_UINT64, uint64s);
        CASE(TBR_FLOAT32, floats);
        CASE(TBR_FLOAT64, doubles);
    case TBR_FLOAT16:
        sixteens(op, target, first, second, nbytes, widen, narrow);
        break;
    default:
        sixteens(op, target, first, second, nbytes, widen_brain, narrow_brain);
    }
}

void reduce_portable(unsigned reduction, uint8_t *target, const uint8_t *first,
                     const uint8_t *second, size_t nbytes)
{
    any_type(reduction, target, first, second, nbytes, widen_half, narrow_half);
}

static void divide_portable(unsigned reduction, uint8_t *target, uint32_t divisor, size_t nbytes)
{
    divide(reduction, target, divisor, nbytes, widen_half, narrow_half);
}

/* ---- The vector unit ---- */

static bool has_vectors;

#ifdef VECTORS
VECTORS static void widen_half_vectors(float *restrict wide, const uint8_t *restrict narrow,
                                       size_t count)
{
    size_t at = 0;
#ifdef __x86_64__
    for (; at + 8 <= count; at += 8)
        _mm256_storeu_ps(wide + at,
                         _mm256_cvtph_ps(_mm_loadu_si128((const void *)(narrow + 2 * at))));
#else
    for (; at + 4 <= count; at += 4)
        vst1q_f32(wide + at, vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(narrow + 2 * at))));
#endif
    widen_half(wide + at, narrow + 2 * at, count - at);
}

VECTORS static void narrow_half_vectors(uint8_t *restrict narrow, const float *restrict wide,
                                        size_t count)
{
    size_t at = 0;
#ifdef __x86_64__
    for (; at + 8 <= count; at += 8)
        _mm_storeu_si128((void *)(narrow + 2 * at),
                         _mm256_cvtps_ph(_mm256_loadu_ps(wide + at), _MM_FROUND_TO_NEAREST_INT));
#else
    for (; at + 4 <= count; at += 4)
        vst1_u8(narrow + 2 * at, vreinterpret_u8_f16(vcvt_f16_f32(vld1q_f32(wide + at))));
#endif
    narrow_half(narrow + 2 * at, wide + at, count - at);
}

VECTORS static void reduce_vectors(unsigned reduction, uint8_t *target, const uint8_t *first,
                                   const uint8_t *second, size_t nbytes)
{
    any_type(reduction, target, first, second, nbytes, widen_half_vectors, narrow_half_vectors);
}

VECTORS static void divide_vectors(unsigned reduction, uint8_t *target, uint32_t divisor,
                                   size_t nbytes)
{
    divide(reduction, target, divisor, nbytes, widen_half_vectors, narrow_half_vectors);
}

__attribute__((constructor)) static void find_vectors(void)
{
#ifdef __x86_64__
    unsigned unused, features = 0;
    __builtin_cpu_init();
    __get_cpuid(1, &unused, &unused, &features, &unused);
    has_vectors = __builtin_cpu_supports("avx2") && (features & bit_F16C);
#else
    has_vectors = getauxval(AT_HWCAP) & HWCAP_ASIMD;
#endif
}
#else
#define reduce_vectors reduce_portable
#define divide_vectors divide_portable
#endif

bool reduce_has_vectors(void)
{
    return has_vectors;
}

void reduce(unsigned reduction, uint8_t *target, const uint8_t *first, const uint8_t *second,
            size_t nbytes)
{
    (has_vectors ? reduce_vectors : reduce_portable)(reduction, target, first, second, nbytes);
}

size_t reduction_element_bytes(unsigned reduction)
{
    static const uint8_t sizes[ELEMENT_MASK + 1] = {
        [TBR_INT8] = 1,    [TBR_INT16] = 2,    [TBR_INT32] = 4,   [TBR_INT64] = 8,
        [TBR_UINT8] = 1,   [TBR_UINT16] = 2,   [TBR_UINT32] = 4,  [TBR_UINT64] = 8,
        [TBR_FLOAT16] = 2, [TBR_BFLOAT16] = 2, [TBR_FLOAT32] = 4, [TBR_FLOAT64] = 8,
    };
    return reduction > (ELEMENT_MASK | OPERATOR_MASK) ? 0 : sizes[reduction & ELEMENT_MASK];
}

void tbr_reduce(unsigned reduction, void *target, const void *first, const void *second,
                uint64_t nbytes)
{
    reduce(reduction, target, first, second, nbytes);
}

void tbr_divide(unsigned reduction, void *target, uint32_t divisor, uint64_t nbytes)
{
    (has_vectors ? divide_vectors : divide_portable)(reduction, target, divisor, nbytes);
}
