package discovery

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/worker"
)

const fileInterval = 500 * time.Millisecond

// openFile refuses a file that is wrong, but waits for one that is missing, since its writer may start later.
func openFile(path string) (func(context.Context, report), error) {
	if !filepath.IsAbs(path) {
		return nil, errors.New("the path must be absolute, as in file:///etc/kvrouter/workers")
	}
	last, err := readList(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	// Reading by name, and not watching an inode, follows an edit, a rename and a swap of links alike.
	return func(ctx context.Context, report report) {
		repeat(ctx, fileInterval, func() {
			list, err := readList(path)
			// A list counts once it has been read twice, since the first may be half written.
			if err != nil || slices.Equal(list, last) {
				report(list, err)
			}
			last = list
		})
	}, nil
}

func readList(path string) ([]endpoint, error) {
	data, err := access.ReadText(path)
	if err != nil {
		return nil, err
	}
	return parseList(string(data))
}

var (
	lineEnd = regexp.MustCompile(`\r\n?|\n`)
	comment = regexp.MustCompile(`(^|\s)#.*`)
)

// parseList reads a worker spec from each line that is not blank or a comment.
func parseList(text string) (list []endpoint, _ error) {
	earlier := map[string]worker.Spec{}
	for i, line := range lineEnd.Split(text, -1) {
		// Editors and web pages leave marks that cannot be seen, and spreadsheets leave empty cells.
		line = strings.TrimFunc(comment.ReplaceAllString(strings.TrimFunc(line, isBlank), ""), func(r rune) bool { return isBlank(r) || r == ',' })
		if line == "" {
			continue
		}
		if !utf8.ValidString(line) || strings.ContainsRune(line, 0) {
			return nil, fmt.Errorf("line %d is not UTF-8 text; save the file as that", i+1)
		}
		spec, err := worker.ParseSpec(line)
		if err != nil {
			return nil, fmt.Errorf("line %d: %.500w", i+1, err)
		}
		id := spec.ID(spec.URL)
		twin, taken := earlier[id]
		if twin == spec {
			continue
		}
		if taken {
			return nil, fmt.Errorf("line %d: two workers have the id %q; give each its own name=, or drop one", i+1, id)
		}
		list, earlier[id] = append(list, endpoint{spec: spec}), spec
	}
	return list, nil
}

func isBlank(r rune) bool { return unicode.IsSpace(r) || unicode.Is(unicode.Cf, r) || r == '\x1a' }
