#include "crypto.h"

#include <dlfcn.h>
#include <pthread.h>

enum { GET_TAG = 0x10, SET_TAG = 0x11, SAME_DIRECTION = -1 };

/* OpenSSL 1.1, 3 and 4 agree on these signatures. */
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
} openssl;

static bool loaded;

static void load_once(void)
{
    static const char *const names[] = {"libcrypto.so.4", "libcrypto.so.3", "libcrypto.so.1.1"};
    void *library = NULL;
    for (size_t at = 0; !library && at < sizeof names / sizeof *names; at++)
        library = dlopen(names[at], RTLD_NOW | RTLD_LOCAL);
#define FIND(name) (*(void **)&openssl.name = dlsym(library, #name))
    loaded = library && FIND(EVP_CIPHER_CTX_new) && FIND(EVP_CIPHER_CTX_free) &&
             FIND(EVP_CIPHER_CTX_ctrl) && FIND(EVP_CipherInit_ex) && FIND(EVP_CipherUpdate) &&
             FIND(EVP_CipherFinal_ex) && FIND(EVP_aes_128_gcm) && FIND(EVP_sha256) && FIND(HMAC);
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
    return openssl.HMAC(openssl.EVP_sha256(), secret, CRYPTO_SECRET_BYTES, &label, sizeof label,
                        derived, NULL) != NULL;
}

struct cipher *cipher_new(bool encrypts)
{
    struct cipher *cipher = openssl.EVP_CIPHER_CTX_new();
    if (cipher && openssl.EVP_CipherInit_ex(cipher, openssl.EVP_aes_128_gcm(), NULL, NULL, NULL,
                                            encrypts) == 1)
        return cipher;
    cipher_free(cipher);
    return NULL;
}

void cipher_free(struct cipher *cipher)
{
    if (cipher)
        openssl.EVP_CIPHER_CTX_free(cipher);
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
