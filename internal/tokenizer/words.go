package tokenizer

import "slices"

const (
	// wordBatch is about how many words are looked up together, and maxBatch the most.
	wordBatch = 256
	maxBatch  = wordBatch + windowBytes
	// maxCachedBytes is the longest word that is cached.
	maxCachedBytes = 256
	// A word that is not cached is merged in fragments of a little over fragmentBytes, which in CJK text fit a lane.
	fragmentBytes = 48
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
		e.lookUp()
		e.queued, e.bounds = e.queued[:0], e.bounds[:1]
	}
}

// lookUp emits the queued words.
func (e *encoder) lookUp() {
	bounds, probes, cache := e.bounds, e.batch.probes[:len(e.bounds)-1], e.cache
	for _, i := range cache.aim(&e.batch, e.queued, bounds) {
		if word := e.queued[bounds[i]:bounds[i+1]]; len(word) <= maxCachedBytes && !isClause(word) {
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
		e.encodeMiss(e.queued[bounds[i]:bounds[i+1]], probes[i])
	}
}

// encodeMiss emits a word that copyHits has stopped at.
func (e *encoder) encodeMiss(word []byte, p probe) {
	switch {
	case len(word) == 0:
		last := len(e.addedIDs) - 1
		e.out, e.addedIDs = append(e.out, e.addedIDs[last]), e.addedIDs[:last]
	case p.key.high == unknownKey || isClause(word):
		e.encodeNewWord(word, wordKey{high: unknownKey})
	default:
		if ids := e.cache.find(p); ids != nil {
			e.out = append(e.out, ids...)
		} else {
			e.encodeNewWord(word, p.key)
		}
	}
}

// isClause reports whether a word is several characters of Chinese or Japanese, which would only crowd the
// cache. It looks at the last character but one, since punctuation may come first.
func isClause(word []byte) bool {
	const lowest, highest = 0xE3, 0xE9 // the first bytes of kana and Han
	return len(word) > 6 && word[len(word)-6]-lowest <= highest-lowest
}

// encodeNewWord emits a word that is not in the cache.
func (e *encoder) encodeNewWord(word []byte, key wordKey) {
	if id, ok := e.model.unmergeableID(word); ok {
		e.out = append(e.out, id)
		e.remember(key, e.out[len(e.out)-1:])
		return
	}
	// Where a character is dropped for want of a token, others meet that junctions knows nothing of.
	if key.high == unknownKey && e.model.hasBytes(word) {
		for len(word) > fragmentBytes*3/2 {
			cut := e.model.junctions.nextCut(word, fragmentBytes)
			e.mergeWord(word[:cut], key)
			word = word[cut:]
		}
	}
	if len(word) > 0 {
		e.mergeWord(word, key)
	}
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
		out = lanes.appendTokens(out, h.lane)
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
