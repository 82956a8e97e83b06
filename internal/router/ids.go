package router

import (
	"crypto/rand"
	"strings"
)

const replicaLength = 10

// NewReplica returns a random id for one run of a router.
func NewReplica() string { return strings.ToLower(rand.Text()[:replicaLength]) }

// NewID returns an id that names this replica, so that any other can forward to it.
// The rest is random, so that it shows nothing of other clients' traffic and cannot be guessed.
func (r *Router) NewID() string { return r.config.Replica + "-" + strings.ToLower(rand.Text()[:16]) }

// ReplicaOf returns the replica that made an id, or "" if it is no id of ours.
func ReplicaOf(id string) string {
	replica, rest, _ := strings.Cut(id, "-")
	isForeign := func(c rune) bool { return (c < 'a' || c > 'z') && (c < '2' || c > '7') }
	if len(replica) != replicaLength || rest == "" || strings.ContainsFunc(replica, isForeign) {
		return ""
	}
	return replica
}
