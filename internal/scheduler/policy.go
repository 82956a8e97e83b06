package scheduler

import (
	"fmt"
	"slices"
)

// Policy is a rule for choosing a worker.
type Policy string

// The policies. Only PolicyCost queues; the others are there to compare it with.
const (
	PolicyCost          Policy = "cost"
	PolicyOverlap       Policy = "overlap"
	PolicyLeastRequests Policy = "least-requests"
	PolicyRoundRobin    Policy = "round-robin"
)

// Policies lists them all, the default first.
var Policies = []Policy{PolicyCost, PolicyOverlap, PolicyLeastRequests, PolicyRoundRobin}

// ParsePolicy checks a policy's name.
func ParsePolicy(name string) (Policy, error) {
	if !slices.Contains(Policies, Policy(name)) {
		return "", fmt.Errorf("policy %q is unknown; use cost, overlap, least-requests or round-robin", name)
	}
	return Policy(name), nil
}
