#include "crypto.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "aiotbrdma.h"

enum { GET_TAG = 0x10, SET_TAG = 0x11, SAME_DIRECTION = -1, X25519 = 1034, X25519_BYTES = 32 };

enum { NO_ATEXIT = 0x80000, EXIT_PATIENCE_MS = 200 };

/* OpenSSL 1.1.1, 3 and 4 agree on these signatures. */
static struct {
    struct cipher *(*EVP_CIPHER_CTX_new)(void);
    void (*EVP_CIPHER_CTX_free)(struct cipher *);
    int (*EVP_CIPHER_CTX_ctrl)(struct cipher *, int, int, void *);
    int (*EVP_CipherInit_ex)(struct cipher *, const void *, void *, const uint8_t *,
                             const uint8_t *, int);
    int (*EVP_CipherUpdate)(struct cipher *, uint8_t *, int *, const uint8_t *, int);
    int (*EVP_CipherFinal_ex)(struct cipher *, uint8_t *, int *);
    const void *(*EVP_aes_128_gcm)(void);
    const void *(*EVP_sha256)(void);
    uint8_t *(*HMAC)(const void *, const void *, int, const void *, size_t, uint8_t *, unsigned *);
    void *(*EVP_PKEY_new_raw_private_key)(int, void *, const uint8_t *, size_t);
    void *(*EVP_PKEY_new_raw_public_key)(int, void *, const uint8_t *, size_t);
    void (*EVP_PKEY_free)(void *);
    void *(*EVP_PKEY_CTX_new)(void *, void *);
    void (*EVP_PKEY_CTX_free)(void *);
    int (*EVP_PKEY_derive_init)(void *);
    int (*EVP_PKEY_derive_set_peer)(void *, void *);
    int (*EVP_PKEY_derive)(void *, uint8_t *, size_t *);
    void (*ERR_clear_error)(void);
    int (*OPENSSL_init_crypto)(uint64_t, const void *);
} openssl;

static bool loaded;

/* At exit libcrypto frees its tables, while our threads may still be making a rail. We ask it not
 * to, but that is too late if the program has used it first. So calls that need the tables end
 * before. */
static atomic_bool is_exiting;
static atomic_uint table_users;

/* `leave_tables` must follow, also after false. */
static bool enter_tables(void)
{
    table_users++;
    return !is_exiting;
}

static void leave_tables(void)
{
    table_users--;
}

/* A forked child may have inherited a count that never falls. */
static void stop_using_tables(void)
{
    is_exiting = true;
    for (int waited = 0; table_users && waited < EXIT_PATIENCE_MS; waited++)
        usleep(1000);
}

static void load_once(void)
{
    static const char *const names[] = {"libcrypto.so.4", "libcrypto.so.3", "libcrypto.so.1.1"};
    void *library = NULL;
    for (size_t at = 0; !library && at < sizeof names / sizeof *names; at++)
        library = dlopen(names[at], RTLD_NOW | RTLD_LOCAL);
#define FIND(name) (*(void **)&openssl.name = dlsym(library, #name))
    loaded = library && FIND(EVP_CIPHER_CTX_new) && FIND(EVP_CIPHER_CTX_free) &&
             FIND(EVP_CIPHER_CTX_ctrl) && FIND(EVP_CipherInit_ex) && FIND(EVP_CipherUpdate) &&
             FIND(EVP_CipherFinal_ex) && FIND(EVP_aes_128_gcm) && FIND(EVP_sha256) && FIND(HMAC) &&
             FIND(EVP_PKEY_new_raw_private_key) && FIND(EVP_PKEY_new_raw_public_key) &&
             FIND(EVP_PKEY_free) && FIND(EVP_PKEY_CTX_new) && FIND(EVP_PKEY_CTX_free) &&
             FIND(EVP_PKEY_derive_init) && FIND(EVP_PKEY_derive_set_peer) &&
             FIND(EVP_PKEY_derive) && FIND(ERR_clear_error) && FIND(OPENSSL_init_crypto) &&
             openssl.OPENSSL_init_crypto(NO_ATEXIT, NULL) && !atexit(stop_using_tables);
}

bool crypto_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    return loaded;
}

bool crypto_derive(const uint8_t secret[CRYPTO_SECRET_BYTES], uint64_t label,
                   uint8_t derived[CRYPTO_SECRET_BYTES])
{
    bool works = enter_tables() && openssl.HMAC(openssl.EVP_sha256(), secret, CRYPTO_SECRET_BYTES,
                                                &label, sizeof label, derived, NULL);
    leave_tables();
    return works;
}

bool tbr_x25519(uint8_t *product, const uint8_t *scalar, const uint8_t *point)
{
    if (!crypto_load())
        return false;
    size_t nbytes = X25519_BYTES;
    void *ours = openssl.EVP_PKEY_new_raw_private_key(X25519, NULL, scalar, nbytes);
    void *theirs = openssl.EVP_PKEY_new_raw_public_key(X25519, NULL, point, nbytes);
    void *context = ours && theirs ? openssl.EVP_PKEY_CTX_new(ours, NULL) : NULL;
    bool works = context && openssl.EVP_PKEY_derive_init(context) == 1 &&
                 openssl.EVP_PKEY_derive_set_peer(context, theirs) == 1 &&
                 openssl.EVP_PKEY_derive(context, product, &nbytes) == 1;
    openssl.EVP_PKEY_CTX_free(context);
    openssl.EVP_PKEY_free(theirs);
    openssl.EVP_PKEY_free(ours);
    /* Python's ssl module would take the error for one of its own. */
    if (!works)
        openssl.ERR_clear_error();
    return works;
}

struct cipher *cipher_new(bool encrypts)
{
    struct cipher *cipher = enter_tables() ? openssl.EVP_CIPHER_CTX_new() : NULL;
    bool works = cipher && openssl.EVP_CipherInit_ex(cipher, openssl.EVP_aes_128_gcm(), NULL, NULL,
                                                     NULL, encrypts) == 1;
    leave_tables();
    if (!works)
        cipher_free(cipher);
    return works ? cipher : NULL;
}

void cipher_free(struct cipher *cipher)
{
    if (enter_tables() && cipher)
        openssl.EVP_CIPHER_CTX_free(cipher);
    leave_tables();
}

bool cipher_set_key(struct cipher *cipher, const uint8_t key[CRYPTO_KEY_BYTES])
{
    return openssl.EVP_CipherInit_ex(cipher, NULL, NULL, key, NULL, SAME_DIRECTION) == 1;
}

bool cipher_begin(struct cipher *cipher, const uint8_t nonce[CRYPTO_NONCE_BYTES],
                  const void *header, size_t header_bytes)
{
    return openssl.EVP_CipherInit_ex(cipher, NULL, NULL, NULL, nonce, SAME_DIRECTION) == 1 &&
           cipher_run(cipher, NULL, header, header_bytes);
}

bool cipher_run(struct cipher *cipher, uint8_t *output, const uint8_t *input, size_t nbytes)
{
    int length;
    return openssl.EVP_CipherUpdate(cipher, output, &length, input, (int)nbytes) == 1;
}

static bool finish(struct cipher *cipher)
{
    uint8_t nothing[CRYPTO_TAG_BYTES];
    int length;
    return openssl.EVP_CipherFinal_ex(cipher, nothing, &length) == 1;
}

bool cipher_seal(struct cipher *cipher, uint8_t tag[CRYPTO_TAG_BYTES])
{
    return finish(cipher) &&
           openssl.EVP_CIPHER_CTX_ctrl(cipher, GET_TAG, CRYPTO_TAG_BYTES, tag) == 1;
}

bool cipher_verify(struct cipher *cipher, uint8_t tag[CRYPTO_TAG_BYTES])
{
    return openssl.EVP_CIPHER_CTX_ctrl(cipher, SET_TAG, CRYPTO_TAG_BYTES, tag) == 1 &&
           finish(cipher);
}
