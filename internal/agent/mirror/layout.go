package mirror

import (
	"slices"

	"github.com/kvrouter/kvrouter/internal/engine"
)

const maxGroups = 256

// layout is what the events have shown of the engine's cache groups. It outlasts a clear.
type layout struct {
	blockSize  int // 0 until a store tells
	group      int // the one that is followed, once blockSize is known
	window     int
	groups     []*hashGroup
	unfollowed []int // the groups that hits depend on, by a rule that is not known
}

func (l *layout) isFollowed(group int) bool { return l.blockSize != 0 && l.group == group }

// follow reports whether a store belongs to the group and block size that are mirrored, and whether they have just
// replaced others. A hit needs every group, so the one that attends furthest is the best bound; and an entry
// smaller than a block is a fragment of one.
func (l *layout) follow(event *engine.Event, statedBlockSize int) (followed, replaced bool) {
	switch {
	case l.blockSize == event.BlockSize && l.group == event.Group:
		return true, false
	case slices.Contains(l.unfollowed, event.Group):
		return false, false
	case l.blockSize == 0:
		if event.BlockSize < statedBlockSize && len(event.Hashes) == 1 {
			return false, false
		}
	case l.group == event.Group && event.BlockSize > l.blockSize:
		replaced = true
	case l.group == event.Group || l.window == event.Window:
		return false, false
	case l.window != 0 && (event.Window == 0 || event.Window > l.window):
		l.leaveUnfollowed(l.group)
		replaced = true
	default:
		l.leaveUnfollowed(event.Group)
		return false, false
	}
	l.blockSize, l.group, l.window = event.BlockSize, event.Group, event.Window
	return true, replaced
}

func (l *layout) leaveUnfollowed(group int) {
	if !slices.Contains(l.unfollowed, group) && len(l.unfollowed) < maxGroups {
		l.unfollowed = append(l.unfollowed, group)
	}
}

func (l *layout) findGroup(id int) *hashGroup {
	for _, g := range l.groups {
		if g.id == id {
			return g
		}
	}
	return nil
}

// claimGroup returns nil if there are too many groups.
func (l *layout) claimGroup(id int) *hashGroup {
	if l.findGroup(id) == nil && len(l.groups) < maxGroups {
		l.groups = append(l.groups, &hashGroup{id: id})
	}
	return l.findGroup(id)
}

// learnWindow takes a window group's rule from a store on the GPU, and reports whether it is news.
func (l *layout) learnWindow(event *engine.Event) bool {
	if event.Lookback <= 0 || event.Medium != engine.GPU || l.isFollowed(event.Group) || slices.Contains(l.unfollowed, event.Group) {
		return false
	}
	g := l.claimGroup(event.Group)
	// An entry smaller than the group's blocks is a fragment of one.
	if g == nil || g.lookback == event.Lookback && g.blockSize >= event.BlockSize {
		return false
	}
	g.lookback, g.blockSize = event.Lookback, max(g.blockSize, event.BlockSize)
	return true
}
