package http1

import (
	"slices"
	"sync"
	"time"
)

// idleConns holds the connections that wait for their next request.
type idleConns struct {
	timeout time.Duration
	perHost int

	mu        sync.Mutex
	byAddress map[string][]idleConn // oldest first
	sweeper   *time.Timer           // nil while there are none
}

type idleConn struct {
	*conn
	since time.Time
}

func (i *idleConns) put(c *conn) {
	i.mu.Lock()
	defer i.mu.Unlock()
	conns := i.byAddress[c.address]
	if len(conns) >= i.perHost {
		c.close()
		return
	}
	if i.sweeper == nil {
		i.byAddress, i.sweeper = map[string][]idleConn{}, time.AfterFunc(i.timeout, i.sweep)
	}
	i.byAddress[c.address] = append(conns, idleConn{c, time.Now()})
}

// take returns the newest connection that its server has not closed, or nil.
func (i *idleConns) take(address string) *conn {
	for {
		c := i.pop(address)
		if c.conn == nil || time.Since(c.since) < i.timeout && c.isQuiet() {
			return c.conn
		}
		c.close()
	}
}

func (i *idleConns) pop(address string) (newest idleConn) {
	i.mu.Lock()
	defer i.mu.Unlock()
	if conns := i.byAddress[address]; len(conns) > 0 {
		newest = conns[len(conns)-1]
		i.byAddress[address] = slices.Delete(conns, len(conns)-1, len(conns))
	}
	return newest
}

func (i *idleConns) sweep()    { i.closeOlderThan(i.timeout) }
func (i *idleConns) closeAll() { i.closeOlderThan(0) }

func (i *idleConns) closeOlderThan(age time.Duration) {
	i.mu.Lock()
	defer i.mu.Unlock()
	for address, conns := range i.byAddress {
		old := 0
		for ; old < len(conns) && time.Since(conns[old].since) >= age; old++ {
			conns[old].close()
		}
		if i.byAddress[address] = slices.Delete(conns, 0, old); old == len(conns) {
			delete(i.byAddress, address)
		}
	}
	if len(i.byAddress) > 0 {
		i.sweeper.Reset(i.timeout)
	} else if i.sweeper != nil {
		i.sweeper.Stop()
		i.sweeper = nil
	}
}
