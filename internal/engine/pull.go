package engine

import "github.com/kvrouter/kvrouter/internal/openai"

// Puller is the part of a dialect whose workers can copy a cached prefix from each other.
type Puller interface {
	// AddressPull adds the edit that has a request look for its prefix in the peer tier of a source. A worker computes
	// whatever it does not get. id must be unique among all requests to the two workers.
	AddressPull(edits *openai.Edits, peerAddress string, rank int, id string)
	// PullAdvice names what pulls need of the engine.
	PullAdvice() string
}
