package scheduler

import "slices"

// assumedAdapterSlots stands in for an engine that does not say.
const assumedAdapterSlots = 8

// SetAdapterSlots says how many adapters the GPU holds at once; 0 if unknown.
func (s *Rank) SetAdapterSlots(count int) {
	if count == s.adapterSlots {
		return
	}
	s.adapterSlots = count
	if count > 0 && len(s.adapters) > count {
		s.adapters = slices.Delete(s.adapters, 0, len(s.adapters)-count)
	}
	s.changed()
}

// HasAdapter reports whether an adapter is probably on the GPU, or on its way there.
func (s *Rank) HasAdapter(name string) bool {
	return s.isBusyWith(name) || slices.Contains(s.adapters, name)
}

// AdaptersInUse appends the adapter of each reservation that has one.
func (s *Rank) AdaptersInUse(dst []string) []string {
	for _, r := range s.reservations {
		if r.adapter != "" {
			dst = append(dst, r.adapter)
		}
	}
	return dst
}

func (s *Rank) isBusyWith(adapter string) bool {
	_, busy := slices.BinarySearch(s.busyAdapters, adapter)
	return busy
}

func (s *Rank) usersOf(adapter string) (users int) {
	if !s.isBusyWith(adapter) {
		return 0
	}
	for _, r := range s.reservations {
		if r.adapter == adapter {
			users++
		}
	}
	return users
}

func (s *Rank) deriveBusyAdapters() {
	s.busyAdapters = s.AdaptersInUse(s.busyAdapters[:0])
	slices.Sort(s.busyAdapters)
	s.busyAdapters = slices.Compact(s.busyAdapters)
}

func (s *Rank) adaptersFull() bool {
	if s.adapterSlots == 0 {
		return len(s.adapters) >= assumedAdapterSlots
	}
	return len(s.adapters) >= s.adapterSlots
}

// touchAdapter follows a booking or a release. Like an engine, it pushes out an idle adapter before a busy one.
func (s *Rank) touchAdapter(name string) {
	if name == "" {
		return
	}
	s.deriveBusyAdapters()
	leaving := slices.Index(s.adapters, name)
	if leaving < 0 && s.adaptersFull() {
		leaving = max(0, slices.IndexFunc(s.adapters, func(other string) bool { return !s.isBusyWith(other) }))
	}
	if leaving >= 0 {
		s.adapters = slices.Delete(s.adapters, leaving, leaving+1)
	}
	s.adapters = append(s.adapters, name)
}
