package access

import (
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"strings"
)

const hashPrefix = "sha256:"

// NewKey returns a random key, for a tenant or as an admin token. It has at least 128 bits, which is why a fast
// hash is enough to store it.
func NewKey() string { return "kvr_" + strings.ToLower(rand.Text()) }

// HashKey returns a key in the form that the tenants and tokens files hold.
func HashKey(key string) string {
	sum := sha256.Sum256([]byte(key))
	return hashPrefix + hex.EncodeToString(sum[:])
}

type digest = [sha256.Size]byte

// parseHash never quotes its input, which by mistake may be the key itself.
func parseHash(text string) (digest, error) {
	digits, tagged := strings.CutPrefix(strings.TrimSpace(text), hashPrefix)
	sum, err := hex.DecodeString(digits)
	if !tagged || err != nil || len(sum) != sha256.Size {
		return digest{}, errors.New(`expected a key's hash, "sha256:" and 64 hex digits, as "kvrouter keygen" prints it`)
	}
	if digest(sum) == sha256.Sum256(nil) {
		return digest{}, errors.New("this is the hash of an empty key")
	}
	return digest(sum), nil
}

// keyring finds the holder of a key. The first bytes of the key's hash pick a bucket and the whole hash is compared
// in constant time, so the time taken says nothing about how close a guess was.
type keyring[T any] map[[4]byte][]heldKey[T]

type heldKey[T any] struct {
	sum    digest
	holder T
}

func (r keyring[T]) add(sum digest, holder T) {
	bucket := [4]byte(sum[:])
	r[bucket] = append(r[bucket], heldKey[T]{sum, holder})
}

func (r keyring[T]) find(key string) (T, bool) { return r.findHash(sha256.Sum256([]byte(key))) }

func (r keyring[T]) findHash(sum digest) (holder T, found bool) {
	for _, held := range r[[4]byte(sum[:])] {
		if subtle.ConstantTimeCompare(held.sum[:], sum[:]) == 1 {
			holder, found = held.holder, true
		}
	}
	return holder, found
}

// credentials returns what follows the scheme in an Authorization header, or "" if it has another scheme.
func credentials(authorization, scheme string) string {
	given, rest, _ := strings.Cut(strings.TrimSpace(authorization), " ")
	if !strings.EqualFold(given, scheme) {
		return ""
	}
	return strings.TrimSpace(rest)
}
