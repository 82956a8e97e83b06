package prompt

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/zeebo/xxh3"

	"github.com/kvrouter/kvrouter/internal/jinja"
)

// Media describes a prompt's images, sounds and videos, none of which is decoded.
type Media struct {
	Items []MediaItem // in the order of the prompt; never empty
	// Unexpanded is the whole prompt before the engine replaces each item's placeholder with the item's own tokens.
	Unexpanded []uint32
	// Approximate says that the text around the items may differ from the engine's.
	Approximate bool
}

// MediaItem is one image, sound or video.
type MediaItem struct {
	// Fingerprint is a hash of the item as the request gives it, within the request's scope.
	Fingerprint xxh3.Uint128
	// Remote says that the request only points at the item, so that the same fingerprint may come to mean another.
	Remote bool
	// Following is about the tokens from the item up to the next one, or to the end. It is the same in every turn.
	Following []uint32
}

const (
	// TokensPerMediaItem is a guess at what an image, a sound or a video adds to a prompt.
	TokensPerMediaItem = 1024
	// mediaMark goes on both sides of an item's number, in a render that is made only to find the items' places.
	mediaMark = "\ue000medium\ue000"
	// unknownPlaceholder stands for a placeholder that the engine puts in by itself, without the template.
	unknownPlaceholder = math.MaxUint32
)

// mediaLog collects the media parts that one render meets.
type mediaLog struct {
	marking bool // parts are to be rendered as marks
	parts   []*jinja.Dict
}

// note returns the part's mark.
func (l *mediaLog) note(part *jinja.Dict) string {
	l.parts = append(l.parts, part)
	return mediaMark + strconv.Itoa(len(l.parts)-1) + mediaMark
}

// renderWithMedia renders a chat. What a media part becomes is the template's choice, so it finds their places by
// rendering again with marks instead.
func (j *job) renderWithMedia(c chat, log *mediaLog, render func(dst []byte) ([]byte, error)) (in input, err error) {
	j.text, err = render(j.text[:0])
	if err != nil {
		return input{}, err
	}
	in = input{text: stringOf(j.text), media: log.parts, special: c.special, approximate: c.approximate, detached: c.detached}
	if c.detached {
		if _, added, found := strings.Cut(in.text, storedAnswerMark); found {
			in.text, in.special = added, false
		}
		return in, nil
	}
	if len(in.media) == 0 {
		return in, nil
	}
	*log = mediaLog{marking: true}
	marked, err := render(nil)
	in.marked = stringOf(marked)
	return in, err
}

// encodeMedia fills in a prompt with media, given the tokens of its text.
func (e *Encoder) encodeMedia(j *job, p *Prompt, in input, tokens []uint32, scope uint64) {
	pieces := strings.Split(in.marked, mediaMark)
	same := commonPrefix([]byte(pieces[0]), []byte(in.text))
	before := e.cache.Encode(scope, strings.ToValidUTF8(in.text[:same], ""), in.special)
	// The last token before an item may merge with what the engine puts in its place.
	known := max(0, min(commonPrefix(before, tokens), len(before)-1))
	p.Tokens = before[:known:known]
	// Marks in the request's own text could name one large item thousands of times.
	if len(pieces) < 3 || len(pieces)%2 == 0 || strings.Contains(in.text, mediaMark) {
		return
	}
	// These change what the engine makes of every item.
	seed := xxh3.HashSeed(j.req.Field("media_io_kwargs"), xxh3.HashSeed(j.req.Field("mm_processor_kwargs"), scope))
	media := &Media{Unexpanded: tokens, Approximate: in.approximate}
	for i := 1; i < len(pieces); i += 2 {
		number, err := strconv.Atoi(pieces[i])
		if err != nil || number < 0 || number >= len(in.media) {
			return // the template has changed a mark
		}
		item := describeItem(in.media[number], seed)
		item.Following = e.cache.Encode(scope, pieces[i+1], false)
		media.Items = append(media.Items, item)
	}
	if in.lacksPlaceholders {
		media.Unexpanded = e.cache.Encode(scope, pieces[0], in.special)
		if in.special {
			media.Unexpanded = media.Unexpanded[:len(media.Unexpanded)-e.trailing]
		}
		for _, item := range media.Items {
			media.Unexpanded = append(append(media.Unexpanded, unknownPlaceholder), item.Following...)
		}
	}
	p.Media = media
}

func describeItem(part *jinja.Dict, seed uint64) MediaItem {
	kind, hasher := partType(part), xxh3.NewSeed(seed)
	hashValue(hasher, modalities[kind])
	// An engine takes a uuid for the item, whose bytes a later turn may then leave out.
	if uuid := asString(part.At("uuid")); uuid != "" {
		hashValue(hasher, uuid)
		return MediaItem{Fingerprint: hasher.Sum128()}
	}
	hashValue(hasher, part)
	return MediaItem{Fingerprint: hasher.Sum128(), Remote: hasRemoteURL(part)}
}

// hasRemoteURL reports whether a media part of any API points at its item, rather than holding it.
func hasRemoteURL(part *jinja.Dict) bool {
	return slices.ContainsFunc([]string{"image_url", "audio_url", "video_url", "input_audio", "source"}, func(key string) bool {
		source := part.At(key)
		url := asString(source) + asString(asDict(source).At("url"))
		return url != "" && !strings.HasPrefix(url, "data:")
	})
}

// hashValue leaves out what clients change from turn to turn: the order of keys, and marks for caching.
func hashValue(hasher *xxh3.Hasher, v jinja.Value) {
	switch v := v.(type) {
	case *jinja.Dict:
		var keys []string
		for key, member := range v.All() {
			if member != nil && key != "cache_control" && key != "prompt_cache_breakpoint" {
				keys = append(keys, key)
			}
		}
		slices.Sort(keys)
		for _, key := range keys {
			hashValue(hasher, key)
			hashValue(hasher, v.At(key))
		}
	case jinja.List:
		for _, item := range v {
			hashValue(hasher, ",")
			hashValue(hasher, item)
		}
		hashValue(hasher, "]")
	case string:
		_, _ = hasher.Write(binary.LittleEndian.AppendUint64(nil, uint64(len(v)))) // a hasher never fails
		_, _ = hasher.WriteString(v)
	default:
		hashValue(hasher, fmt.Sprint(v))
	}
}
