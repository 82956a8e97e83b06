package jinja

import (
	"fmt"
	"strings"
	"time"
)

// timeLayouts are the directives that Go can format. Python's now() has no zone.
var timeLayouts = map[byte]string{
	'a': "Mon", 'A': "Monday", 'b': "Jan", 'h': "Jan", 'B': "January", 'c': "Mon Jan _2 15:04:05 2006",
	'd': "02", 'D': "01/02/06", 'e': "_2", 'F': "2006-01-02", 'H': "15", 'I': "03", 'j': "002", 'm': "01",
	'M': "04", 'n': "\n", 'p': "PM", 'P': "pm", 'r': "03:04:05 PM", 'R': "15:04", 'S': "05", 't': "\t",
	'T': "15:04:05", 'x': "01/02/06", 'X': "15:04:05", 'y': "06", 'Y': "2006", 'z': "", 'Z': "", '%': "%",
}

// strftime formats the time of the render as glibc does in the C locale.
func (r *renderer) strftime(format string) string {
	start := len(r.out)
	for {
		text, rest, _ := strings.Cut(format, "%")
		if rest == "" {
			r.write(format)
			return r.take(start)
		}
		r.write(text)
		directive, unpadded := strings.CutPrefix(rest, "-")
		if directive == "" {
			r.unsupported("this time format")
		}
		field := r.timeField(directive[0])
		if unpadded && field != "" && strings.Trim(field, " 0123456789") == "" {
			field = strings.TrimLeft(field[:len(field)-1], "0 ") + field[len(field)-1:]
		}
		r.write(field)
		format = directive[1:]
	}
}

func (r *renderer) timeField(directive byte) string {
	t := r.now
	if layout, ok := timeLayouts[directive]; ok {
		return t.Format(layout)
	}
	year, week := t.ISOWeek()
	sinceSunday, sinceMonday := int(t.Weekday()), int(t.Weekday()+6)%7
	switch directive {
	case 'f':
		return fmt.Sprintf("%06d", t.Nanosecond()/int(time.Microsecond))
	case 'k':
		return fmt.Sprintf("%2d", t.Hour())
	case 'l':
		return fmt.Sprintf("%2s", t.Format("3"))
	case 's':
		return fmt.Sprint(t.Unix())
	case 'u':
		return fmt.Sprint(sinceMonday + 1)
	case 'w':
		return fmt.Sprint(sinceSunday)
	case 'G':
		return fmt.Sprint(year)
	case 'V':
		return fmt.Sprintf("%02d", week)
	case 'U':
		return fmt.Sprintf("%02d", (t.YearDay()+6-sinceSunday)/7)
	case 'W':
		return fmt.Sprintf("%02d", (t.YearDay()+6-sinceMonday)/7)
	}
	r.unsupported("this time format")
	return ""
}
