package tokenizer

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
)

const (
	// minSharedBytes is the least text that is worth waking another core for.
	minSharedBytes   = 128 << 10
	sharedChunkBytes = 16 << 10
)

// chunk is the text between two cuts.
type chunk struct {
	text  string
	first bool
	key   chunkKey // zero unless a PrefixCache keeps it
	ids   []uint32 // nil until they are known
}

// cutIntoChunks appends chunks of at least size bytes, and a last one of any size. Texts that start
// alike are cut alike.
func (t *Tokenizer) cutIntoChunks(chunks []chunk, text string, size int) []chunk {
	for start := 0; start < len(text); {
		end := t.nextCut(text, start+size)
		chunks = append(chunks, chunk{text: text[start:end], first: start == 0})
		start = end
	}
	return chunks
}

// joinChunks appends the ids of chunks, growing dst once.
func (t *Tokenizer) joinChunks(dst []uint32, chunks []chunk, addSpecial bool) []uint32 {
	before, after := t.specialTokens(addSpecial)
	total := len(before) + len(after)
	for i := range chunks {
		total += len(chunks[i].ids)
	}
	dst = append(slices.Grow(dst, total), before...)
	for i := range chunks {
		dst = append(dst, chunks[i].ids...)
	}
	return append(dst, after...)
}

// busyCores counts the goroutines of this process that are at work on long texts.
var busyCores atomic.Int64

// spareCores returns how many cores could help one more long text.
func spareCores() int { return runtime.GOMAXPROCS(0) - 1 - int(busyCores.Load()) }

// keeper returns a copy of a chunk's ids that outlasts the scratch space that they are in.
type keeper func(key chunkKey, ids []uint32) []uint32

func cloneIDs(_ chunkKey, ids []uint32) []uint32 { return slices.Clone(ids) }

// encodeMissing gives ids to each chunk that lacks them. If that is much work, other goroutines take
// chunks too. The caller never waits for one that has not started, so busy cores cost it nothing.
func (t *Tokenizer) encodeMissing(chunks []chunk, keep keeper) {
	job := &chunkJob{tokenizer: t, keep: keep, chunks: make([]*chunk, 0, len(chunks))}
	size := 0
	for i := range chunks {
		if chunks[i].ids == nil {
			job.chunks, size = append(job.chunks, &chunks[i]), size+len(chunks[i].text)
		}
	}
	job.unfinished.Add(len(job.chunks))
	if size >= minSharedBytes {
		others := max(0, min(spareCores(), size/(minSharedBytes/2)-1, len(job.chunks)-1))
		busyCores.Add(int64(1 + others))
		defer busyCores.Add(-int64(1 + others))
		for range others {
			go job.work()
		}
	}
	job.work()
	job.unfinished.Wait()
}

type chunkJob struct {
	tokenizer  *Tokenizer
	keep       keeper
	chunks     []*chunk
	taken      atomic.Int64
	unfinished sync.WaitGroup
}

var idScratch = sync.Pool{New: func() any { return new([]uint32) }}

func (j *chunkJob) work() {
	scratch, _ := idScratch.Get().(*[]uint32)
	for i := j.taken.Add(1); i <= int64(len(j.chunks)); i = j.taken.Add(1) {
		c := j.chunks[i-1]
		*scratch = j.tokenizer.encodeChunk((*scratch)[:0], c.text, c.first)
		c.ids = j.keep(c.key, *scratch)
		j.unfinished.Done()
	}
	if cap(*scratch) <= maxPooledBytes {
		idScratch.Put(scratch)
	}
}
