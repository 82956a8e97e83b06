package jsonrun

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"
)

// checkAgainstPlainSearch tries both the code for this processor and the portable code.
func checkAgainstPlainSearch(t *testing.T, data []byte, start int) {
	t.Helper()
	rest := data[start:]
	want := slices.IndexFunc(rest, func(b byte) bool { return b == '"' || b == '\\' || b < ' ' })
	if want < 0 {
		want = len(rest)
	}
	wantASCII := !slices.ContainsFunc(rest[:want], func(b byte) bool { return b > 127 })
	if end, ascii := End(data, start); end != start+want || ascii != wantASCII {
		t.Fatalf("End(%q, %d) = %d, %v; want %d, %v", data, start, end, ascii, start+want, wantASCII)
	}
	if n, ascii := portableLength(rest); n != want || ascii != wantASCII {
		t.Fatalf("portableLength(%q) = %d, %v; want %d, %v", rest, n, ascii, want, wantASCII)
	}
}

func TestEveryByteAtEveryPlace(t *testing.T) {
	for place := range 75 {
		for b := range 256 {
			data := bytes.Repeat([]byte("a"), 75)
			data[place] = byte(b)
			checkAgainstPlainSearch(t, data, 0)
		}
	}
}

func TestRandomRunsEndWhereAPlainSearchSays(t *testing.T) {
	const awkward = "\"\\\x00\x1f !#[]\x7f\x80\xa2\xdc\xff"
	rng := rand.New(rand.NewPCG(1, 1))
	for range 50_000 {
		data := bytes.Repeat([]byte("a"), 140)
		for range rng.IntN(8) {
			data[rng.IntN(len(data))] = awkward[rng.IntN(len(awkward))]
		}
		size := rng.IntN(len(data) + 1)
		checkAgainstPlainSearch(t, data[:size], rng.IntN(size+1))
	}
}
