package tokenizer

import (
	"slices"
	"unicode/utf8"
)

const (
	// wordBatch is about how many words are looked up together, and maxBatch the most.
	wordBatch = 256
	maxBatch  = wordBatch + windowBytes
	// maxCachedBytes is the longest word that is cached.
	maxCachedBytes = 256
)

// hole is room in the output for a word that waits in a lane, with one place for each of its bytes.
type hole struct{ start, end, lane int }

// queueWords splits the last piece of the pre-tokenizer. Words are looked up a batch at a time, also
// where pieces are short, so that the waits for memory overlap.
func (e *encoder) queueWords(text []byte) {
	for len(text) > 0 {
		switch m := e.model; {
		case e.scanner != nil:
			e.bounds = e.scanner.split(e.bounds, text)
		case !m.lossy && len(m.unmergeable) == 0:
			e.bounds = m.junctions.split(e.bounds, text)
		default:
			e.bounds = append(e.bounds, uint32(len(e.queued)+len(text)))
		}
		taken := int(e.bounds[len(e.bounds)-1]) - len(e.queued)
		e.queued, text = append(e.queued, text[:taken]...), text[taken:]
		if len(e.bounds) > wordBatch {
			e.flushWords()
		}
	}
}

func (e *encoder) queueToken(id uint32) {
	if e.wordModel != nil {
		e.out = append(e.out, id)
		return
	}
	e.bounds, e.addedIDs = append(e.bounds, uint32(len(e.queued))), append(e.addedIDs, id)
	if len(e.bounds) > wordBatch {
		e.flushWords()
	}
}

func (e *encoder) flushWords() {
	if len(e.bounds) > 1 {
		slices.Reverse(e.addedIDs)
		e.queued = padded(e.queued)
		e.encodeQueued()
		e.queued, e.bounds = e.queued[:0], e.bounds[:1]
	}
}

func (e *encoder) encodeQueued() {
	text, bounds := e.queued, e.bounds
	long := e.cache.aim(&e.batch, text, bounds)
	fragments, done := e.fragments[:0], 0
	for _, i := range long {
		if word := text[bounds[i]:bounds[i+1]]; e.fallsApart(word) {
			fragments = append(fragments, bounds[done:i+1]...)
			fragments, done = e.model.junctions.appendCuts(fragments, word, bounds[i]), int(i)+1
		}
	}
	if done == 0 {
		e.lookUp(bounds, long)
		return
	}
	e.fragments = append(fragments, bounds[done:]...)
	for start := 0; start < len(e.fragments)-1; start += wordBatch {
		some := e.fragments[start:min(start+wordBatch+1, len(e.fragments))]
		e.lookUp(some, e.cache.aim(&e.batch, text, some))
	}
}

// fallsApart reports whether a long word is better taken in fragments. Indentation and identifiers
// come again whole. A clause of CJK text would only crowd the cache.
func (e *encoder) fallsApart(word []byte) bool {
	if len(word) <= maxCachedBytes && (word[len(word)/2] < utf8.RuneSelf || string(word[:len("▁▁")]) == "▁▁") {
		return false
	}
	_, unmergeable := e.model.unmergeable[string(word)]
	// Where a character is dropped for want of a token, others meet that junctions knows nothing of.
	return !unmergeable && e.model.hasBytes(word)
}

// lookUp emits the words or fragments that e.batch is aimed at.
func (e *encoder) lookUp(bounds []uint32, long []uint16) {
	probes, cache := e.batch.probes[:len(bounds)-1], e.cache
	for _, i := range long {
		if word := e.queued[bounds[i]:bounds[i+1]]; len(word) <= maxCachedBytes {
			probes[i] = cache.probe(cache.hashedKey(word))
			prefetch(&cache.slots[probes[i].slot])
		}
	}
	for i := 0; i < len(probes); i++ {
		e.out = slices.Grow(e.out, (len(probes)-i)*inlineIDs+1)
		words, ids := copyHits(cache, e.out[len(e.out):cap(e.out)], probes[i:])
		e.out = e.out[:len(e.out)+ids]
		if i += words; i == len(probes) {
			return
		}
		if last := len(e.addedIDs) - 1; bounds[i] == bounds[i+1] {
			e.out, e.addedIDs = append(e.out, e.addedIDs[last]), e.addedIDs[:last]
		} else if ids := cache.find(probes[i]); ids != nil {
			e.out = append(e.out, ids...)
		} else {
			e.encodeNewWord(bounds[i], bounds[i+1], probes[i].key)
		}
	}
}

// encodeNewWord emits a queued word, or a fragment of one, that is not in the cache.
func (e *encoder) encodeNewWord(start, end uint32, key wordKey) {
	word := e.queued[start:end]
	if id, ok := e.model.unmergeable[string(word)]; ok {
		if at, found := slices.BinarySearch(e.bounds, end); found && e.bounds[at-1] == start {
			e.out = append(e.out, id)
			return
		}
		key.high = unknownKey // if the fragment were cached, the whole word would find it
	}
	e.mergeWord(word, key)
}

// mergeWord merges a long word now, and leaves a hole for a short one.
func (e *encoder) mergeWord(word []byte, key wordKey) {
	g, start := &e.merger, len(e.out)
	recent := &e.recentLanes[key.hash(0)&(len(e.recentLanes)-1)]
	lane := int(*recent)
	if lane >= g.lanes.count || e.laneKeys[lane] != key || key.high == unknownKey {
		if lane = g.lanes.count; !g.addLane(e.model, word) {
			e.out = g.mergeInWindows(e.model, e.out)
			e.remember(key, e.out[start:])
			return
		}
		e.laneKeys[lane], *recent = key, uint8(lane)
	}
	e.out = slices.Grow(e.out, len(word))[:start+len(word)]
	e.holes = append(e.holes, hole{start, len(e.out), lane})
	if g.lanes.count == maxLanes || len(e.holes) == 4*maxLanes {
		e.fillHoles()
	}
}

// fillHoles merges the waiting words, and closes up the output around their tokens.
func (e *encoder) fillHoles() {
	if len(e.holes) == 0 {
		return
	}
	lanes := &e.merger.lanes
	lanes.run(e.model)
	out, remembered := e.out[:e.holes[0].start], 0
	for i, h := range e.holes {
		start, following := len(out), e.out[h.end:]
		if i+1 < len(e.holes) {
			following = e.out[h.end:e.holes[i+1].start]
		}
		out = lanes.lanes[h.lane].appendTokens(out)
		if h.lane == remembered {
			e.remember(e.laneKeys[h.lane], out[start:])
			remembered++
		}
		out = append(out, following...)
	}
	e.out, e.holes, lanes.count = out, e.holes[:0], 0
}

// remember caches a word's ids. Whoever finds the cache full first replaces it.
func (e *encoder) remember(key wordKey, ids []uint32) {
	if key.high == unknownKey || e.cache.add(key, ids) {
		return
	}
	if e.cache.retired.CompareAndSwap(false, true) {
		e.words.Store(e.cache.emptied())
	}
	e.cache = e.words.Load()
}
