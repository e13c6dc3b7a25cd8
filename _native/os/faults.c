#include "util/faults.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

/* In the default model, a thread's first use may allocate, which a signal handler must not. */
#define PER_THREAD static _Thread_local __attribute__((tls_model("initial-exec")))

PER_THREAD sigjmp_buf *volatile current_escape;
PER_THREAD volatile bool is_passing_on;
static struct sigaction previous_for_bus, previous_for_segv;

bool faults_catch(sigjmp_buf *escape)
{
    current_escape = escape;
    atomic_signal_fence(memory_order_seq_cst);
    return true;
}

void faults_release(void)
{
    atomic_signal_fence(memory_order_seq_cst);
    current_escape = NULL;
}

static void take_fault(int number, siginfo_t *info, void *context)
{
    sigjmp_buf *escape = current_escape;
    if (escape) {
        current_escape = NULL;
        siglongjmp(*escape, 1);
    }
    const struct sigaction previous = number == SIGBUS ? previous_for_bus : previous_for_segv;
    /* The other handler may pass it back, if it was installed between two times of ours. */
    if (is_passing_on || previous.sa_handler == SIG_DFL || previous.sa_handler == SIG_IGN) {
        signal(number, SIG_DFL);
        raise(number);
        return;
    }
    is_passing_on = true;
    if (previous.sa_flags & SA_SIGINFO)
        previous.sa_sigaction(number, info, context);
    else
        previous.sa_handler(number);
    is_passing_on = false;
}

static void install(int number, struct sigaction *previous)
{
    /* SA_NODEFER, since the jump does not restore the signal mask. */
    struct sigaction present,
        ours = {.sa_sigaction = take_fault, .sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK};
    if (!sigaction(number, NULL, &present) && present.sa_sigaction != take_fault) {
        *previous = present;
        sigaction(number, &ours, NULL);
    }
}

void faults_install(void)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (pthread_mutex_trylock(&lock))
        return;
    install(SIGBUS, &previous_for_bus);
    /* Where assertions are on, a wild pointer of our own must still crash. */
#ifdef NDEBUG
    install(SIGSEGV, &previous_for_segv);
#endif
    pthread_mutex_unlock(&lock);
}
