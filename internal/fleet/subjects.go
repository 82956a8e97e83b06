package fleet

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/zeebo/xxh3"
)

var clusterPattern = regexp.MustCompile(`^[A-Za-z0-9_-]+$`)

// CheckCluster refuses a name that could not be part of a subject.
func CheckCluster(name string) error {
	if len(name) > 128 || !clusterPattern.MatchString(name) {
		return fmt.Errorf("%q is not a cluster name; use 1 to 128 letters, digits, - and _", name)
	}
	return nil
}

func (c *Conn) subject(parts ...string) string {
	return "kvrouter." + c.config.Cluster + ".v1." + strings.Join(parts, ".")
}

// idSubject stands a hash in for an id, which may hold dots, spaces and wildcards.
func (c *Conn) idSubject(kind, id string) string {
	return c.subject(kind, strconv.FormatUint(xxh3.HashString(id), 36))
}
