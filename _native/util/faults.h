/* Surviving a program's memory that refuses an access, as a mapped file does that has shrunk or is
 * read-only. The kernel fails a system call then, but sends a signal for an access of ours. */
#ifndef TBR_FAULTS_H
#define TBR_FAULTS_H

#include <setjmp.h>
#include <stdbool.h>

/* No variable is used after the jump. */
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wclobbered"
#endif

/* Takes SIGBUS and SIGSEGV, unless we have them. All but our own faults are passed on. */
void faults_install(void);
/* Until faults_release, a fault of this thread jumps there. The simulator returns false instead. */
bool faults_catch(sigjmp_buf *escape);
void faults_release(void);

/* The whole body of a function that returns whether `access` ran to its end. It takes no lock. */
#define TRY_ACCESS(access) \
    sigjmp_buf escape; \
    if (sigsetjmp(escape, 0) || !faults_catch(&escape)) \
        return false; \
    access; \
    faults_release(); \
    return true

#endif
