package core

import "slices"

// slots holds the adapters that are resident on the device. One that a running
// request uses is never replaced.
type slots struct {
	limit    int    // 0 means none
	resident []slot // least recently used first
}

type slot struct {
	adapter, version string
	users            int
}

func (s *slots) find(scope Scope) int {
	return slices.IndexFunc(s.resident, func(r slot) bool { return r.adapter == scope.Adapter && r.version == scope.Version })
}

func (s *slots) oldestIdle() int {
	return slices.IndexFunc(s.resident, func(r slot) bool { return r.users == 0 })
}

func (s *slots) full() bool { return s.limit > 0 && len(s.resident) == s.limit }

func (s *slots) hasRoomFor(scope Scope) bool {
	return scope.Adapter == "" || !s.full() || s.find(scope) >= 0 || s.oldestIdle() >= 0
}

// acquire reports whether the adapter had to be loaded. There must be room.
func (s *slots) acquire(scope Scope) (loaded bool) {
	if scope.Adapter == "" {
		return false
	}
	if i := s.find(scope); i >= 0 {
		s.resident[i].users++
		return false
	}
	if s.full() {
		i := s.oldestIdle()
		s.resident = slices.Delete(s.resident, i, i+1)
	}
	s.resident = append(s.resident, slot{scope.Adapter, scope.Version, 1})
	return true
}

func (s *slots) release(scope Scope) {
	if scope.Adapter == "" {
		return
	}
	i := s.find(scope)
	used := s.resident[i]
	used.users--
	s.resident = append(slices.Delete(s.resident, i, i+1), used)
}
