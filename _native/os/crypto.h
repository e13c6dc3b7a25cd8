/* AES-128-GCM, X25519 and HMAC-SHA256 from the system's OpenSSL, which is loaded at first need so
 * that neither its headers nor the library are needed to install. */
#ifndef TBR_CRYPTO_H
#define TBR_CRYPTO_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    CRYPTO_SECRET_BYTES = 32,
    CRYPTO_KEY_BYTES = 16,
    CRYPTO_NONCE_BYTES = 12,
    CRYPTO_TAG_BYTES = 16
};

struct cipher;

/* The other calls need this one to have succeeded. All return false or NULL on failure. */
bool crypto_load(void);
bool crypto_derive(const uint8_t secret[CRYPTO_SECRET_BYTES], uint64_t label,
                   uint8_t derived[CRYPTO_SECRET_BYTES]);

struct cipher *cipher_new(bool encrypts);
void cipher_free(struct cipher *cipher);
bool cipher_set_key(struct cipher *cipher, const uint8_t key[CRYPTO_KEY_BYTES]);
/* Begins a record. The header is authenticated, but not hidden. */
bool cipher_begin(struct cipher *cipher, const uint8_t nonce[CRYPTO_NONCE_BYTES],
                  const void *header, size_t header_bytes);
bool cipher_run(struct cipher *cipher, uint8_t *output, const uint8_t *input, size_t nbytes);
bool cipher_seal(struct cipher *cipher, uint8_t tag[CRYPTO_TAG_BYTES]);
bool cipher_verify(struct cipher *cipher, uint8_t tag[CRYPTO_TAG_BYTES]);

#endif
