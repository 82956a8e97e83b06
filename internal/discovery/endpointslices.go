package discovery

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// endpointSlice is the part of a discovery.k8s.io/v1 EndpointSlice that is needed.
type endpointSlice struct {
	Metadata  struct{ Name string }
	Endpoints []sliceEndpoint
	Ports     []struct {
		Name string
		Port int
	}
}

type sliceEndpoint struct {
	Addresses  []string // all lead to one pod
	Conditions struct {
		Ready       *bool // absent means ready
		Terminating bool
	}
	TargetRef struct{ Kind, Name string }
}

func (e *sliceEndpoint) condition() condition {
	switch {
	case e.Conditions.Terminating:
		return terminating
	case e.Conditions.Ready != nil && !*e.Conditions.Ready:
		return unready
	}
	return ready
}

// merge lists each pod once. One can be in several slices: for each IP family, while it moves between
// them, or beside a predecessor of the same name.
func (s *service) merge(byName map[string]endpointSlice) ([]endpoint, error) {
	type candidate struct {
		endpoint
		addressBits int
	}
	var candidates []candidate
	var lastFailure error
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		slice := byName[name]
		port, err := s.portIn(&slice)
		if err != nil && len(slice.Endpoints) > 0 {
			lastFailure = err // pods of another version may lack the port
			continue
		}
		for _, e := range slice.Endpoints {
			if len(e.Addresses) == 0 {
				continue
			}
			var pod string
			if e.TargetRef.Kind == "Pod" {
				pod = e.TargetRef.Name
			}
			address, _ := netip.ParseAddr(e.Addresses[0]) // a host name has no bits
			candidates = append(candidates, candidate{endpoint{s.specs.at(e.Addresses[0], port, pod), e.condition()}, address.BitLen()})
		}
	}
	if len(candidates) == 0 {
		return nil, lastFailure
	}
	slices.SortStableFunc(candidates, func(a, b candidate) int {
		return cmp.Or(cmp.Compare(a.condition, b.condition), cmp.Compare(a.addressBits, b.addressBits))
	})
	var list []endpoint
	taken := map[string]bool{}
	for _, c := range candidates {
		if id := c.spec.ID(c.spec.URL); !taken[id] {
			list, taken[id] = append(list, c.endpoint), true
		}
	}
	return list, nil
}

// portIn returns the port that was asked for, or else the only one, or else the one named http.
func (s *service) portIn(slice *endpointSlice) (int, error) {
	var offered []string
	for _, port := range slice.Ports {
		number := strconv.Itoa(port.Port)
		if port.Port > 0 && (port.Name == cmp.Or(s.port, "http") || number == s.port || s.port == "" && len(slice.Ports) == 1) {
			return port.Port, nil
		}
		offered = append(offered, strings.TrimSpace(port.Name+" "+number))
	}
	return 0, fmt.Errorf("its pods' ports are [%s]; name the engines' own, as in k8s://%s/%s:PORT", strings.Join(offered, ", "), s.namespace, s.name)
}
