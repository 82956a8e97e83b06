package worker

import (
	"cmp"
	"fmt"
)

// Role is the part of a split request that a worker is meant for.
type Role string

// The roles.
const (
	Both    Role = ""
	Prefill Role = "prefill"
	Decode  Role = "decode"
)

// ParseRole reads the value of role= in a worker spec.
func ParseRole(text string) (Role, error) {
	for _, role := range []Role{Prefill, Decode, Both} {
		if text == role.String() {
			return role, nil
		}
	}
	return Both, fmt.Errorf("role=%s is unknown; use prefill, decode or both", text)
}

func (r Role) String() string { return cmp.Or(string(r), "both") }

// Transfer is the protocol by which an engine hands a prompt's KV to another. It is empty if the engine has none.
type Transfer string

// The protocols.
const (
	NIXL      Transfer = "nixl"      // vLLM: the prefill leg's reply says where the decode leg reads
	Bootstrap Transfer = "bootstrap" // SGLang: both legs are sent at once, and meet in a room on the prefill worker
	Context   Transfer = "context"   // TensorRT-LLM: the context leg's reply holds the generation leg's parameters
)

// ServesAlone reports whether the engine takes a request that is not split.
func (i *Info) ServesAlone() bool { return i.Transfer != Bootstrap }

// CanSendTo reports whether i can run the prefill leg of a request whose decode leg is on another worker.
func (i *Info) CanSendTo(decode *Info) bool {
	known := i.Transfer == NIXL || i.Transfer == Bootstrap || i.Transfer == Context
	return known && i.Role == Prefill && decode.Role != Prefill && i.Transfer == decode.Transfer
}
