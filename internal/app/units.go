package app

import (
	"fmt"
	"math"
	"reflect"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/alecthomas/kong"
)

// Bytes is a size, written as a number with an optional KiB, MiB, GiB or TiB.
type Bytes int64

// UnmarshalText implements encoding.TextUnmarshaler.
func (b *Bytes) UnmarshalText(text []byte) error {
	digits := strings.TrimRightFunc(string(text), unicode.IsLetter)
	unit := strings.TrimSuffix(strings.ToLower(string(text[len(digits):])), "b")
	scale := map[string]int64{
		"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30, "ti": 1 << 40,
	}[unit]
	count, err := strconv.ParseInt(strings.TrimSpace(digits), 10, 64)
	if err != nil || scale == 0 || count <= 0 || count > math.MaxInt64/4/scale {
		return fmt.Errorf("%q is not a size; write, say, 1048576 or 64MiB", text)
	}
	*b = Bytes(count * scale)
	return nil
}

// decodeTime replaces kong's own, whose error shows no time that would do.
func decodeTime(from *kong.DecodeContext, target reflect.Value) error {
	var text string
	if err := from.Scan.PopValueInto("time", &text); err != nil {
		return err
	}
	duration, err := time.ParseDuration(text)
	if err != nil {
		return fmt.Errorf("%q is not a time; write, say, 500ms, 30s, 10m or 2h", text)
	}
	target.SetInt(int64(duration))
	return nil
}
