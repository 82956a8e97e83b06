package tokenizer

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

// toyModel is a vocabulary that is small enough to merge by the definition.
type toyModel struct {
	ids          map[string]uint32
	texts        []string
	merges       []mergePair
	ranks        map[mergePair]int
	ignoreMerges bool
}

type mergePair [2]string

func newToyModel(symbols []string) *toyModel {
	m := &toyModel{ids: map[string]uint32{}}
	for _, symbol := range symbols {
		m.addToken(symbol)
	}
	return m
}

func (m *toyModel) addToken(token string) {
	if _, ok := m.ids[token]; !ok {
		m.ids[token], m.texts = uint32(len(m.texts)), append(m.texts, token)
	}
}

func (m *toyModel) addMerge(left, right string) {
	m.merges = append(m.merges, mergePair{left, right})
	m.addToken(left + right)
}

func (m *toyModel) rankMerges() {
	m.ranks = map[mergePair]int{}
	for rank, pair := range m.merges {
		m.ranks[pair] = rank
	}
}

func (m *toyModel) file(preTokenizer object) []byte {
	model := object{"vocab": m.ids, "merges": m.merges, "ignore_merges": m.ignoreMerges}
	return restyle(object{"model": model}, object{"pre_tokenizer": preTokenizer})
}

func (m *toyModel) build(t *testing.T, preTokenizer object) *Tokenizer {
	m.rankMerges()
	tok, err := Parse(m.file(preTokenizer))
	if err != nil {
		t.Fatal(err)
	}
	return tok
}

func (m *toyModel) encode(word string) (ids []uint32) {
	if id, ok := m.ids[word]; ok && m.ignoreMerges {
		return []uint32{id}
	}
	symbols := strings.Split(word, "")
	for {
		at, lowest := -1, len(m.merges)
		for i := range len(symbols) - 1 {
			if rank, ok := m.ranks[mergePair(symbols[i:])]; ok && rank < lowest {
				at, lowest = i, rank
			}
		}
		if at < 0 {
			break
		}
		symbols = slices.Replace(symbols, at, at+2, symbols[at]+symbols[at+1])
	}
	for _, symbol := range symbols {
		ids = append(ids, m.ids[symbol])
	}
	return ids
}

func inByteAlphabet(text string) string {
	var spelled []rune
	for _, b := range []byte(text) {
		spelled = append(spelled, byteAlphabet[b])
	}
	return string(spelled)
}

// Random merges cut characters in two and come in any order, which tries every short cut far harder
// than a trained vocabulary does.
func TestShortCutsMergeLikeTheDefinition(t *testing.T) {
	// Some share their first two bytes or their last. The rest are not UTF-8: cut short, stray, and a long form of "a".
	all := []string{"a", "b", "é", "中", "文", "😀", "丁", "ก", "\xe4\xb8", "\xad", "\xe0\x81\xa1"}
	for seed := range uint64(48) {
		characters := all[:6+seed/8]
		rng := rand.New(rand.NewPCG(seed, 6))
		m := newToyModel(strings.Split(string(byteAlphabet[:]), ""))
		m.ignoreMerges = seed%2 == 0
		for range 40 {
			m.rankMerges()
			if ids := m.encode(inByteAlphabet(jumble(rng, characters, 1+rng.IntN(3)))); len(ids) > 1 {
				i := rng.IntN(len(ids) - 1)
				m.addMerge(m.texts[ids[i]], m.texts[ids[i+1]])
			}
		}
		for range seed % 3 * 10 {
			i, j := rng.IntN(len(m.merges)), rng.IntN(len(m.merges))
			m.merges[i], m.merges[j] = m.merges[j], m.merges[i]
		}
		m.merges = append(m.merges, m.merges[3]) // a repeated merge counts where it comes last
		m.addToken(inByteAlphabet("中a"))
		tok := m.build(t, object{"type": "ByteLevel", "add_prefix_space": false, "use_regex": false})
		for range 60 {
			word := jumble(rng, characters, 1+rng.IntN(1+rng.IntN(70)))
			if got, want := tok.Encode(nil, word, false), m.encode(inByteAlphabet(word)); !slices.Equal(got, want) {
				t.Fatalf("seed %d, %q:\n got %v\nwant %v", seed, word, got, want)
			}
		}
	}
}

func TestWindowsGrowWhenTheEndOfAWordDecidesItsStart(t *testing.T) {
	// Each pair outranks the one before it, so pairs form from the right and the first symbol is left over.
	var symbols []string
	for r := range rune(2*mergeWindow + 1) {
		symbols = append(symbols, string(0x4E00+r))
	}
	m := newToyModel(slices.Concat(symbols, strings.Split(string(byteAlphabet[:]), "")))
	for i := len(symbols) - 1; i > 0; i-- {
		m.addMerge(symbols[i-1], symbols[i])
	}
	want := []uint32{0}
	for i := 1; i < len(symbols); i += 2 {
		want = append(want, m.ids[symbols[i]+symbols[i+1]])
	}
	if got := m.build(t, nil).Encode(nil, strings.Join(symbols, ""), false); !slices.Equal(got, want) {
		t.Errorf("got %v..., want %v...", got[:4], want[:4])
	}
}

func TestVeryLongWordsMergeInWindowsAsInOnePiece(t *testing.T) {
	m, rng := Builtin().model, rand.New(rand.NewPCG(7, 7))
	for _, word := range []string{
		strings.Repeat(" ", 5*mergeWindow+3),
		strings.Repeat("er", 2*mergeWindow),
		jumble(rng, strings.Split("thereinsot", ""), 5*mergeWindow),
	} {
		var g merger
		g.symbols = m.appendSymbols(nil, padded([]byte(word)))
		got, ok := g.tryWindows(m, nil, mergeWindow)
		want, _ := g.tryWindows(m, nil, len(word))
		if !ok || !slices.Equal(got, want) {
			t.Errorf("%.20q: the smallest window suffices: %v; %d ids, want %d", word, ok, len(got), len(want))
		}
	}
}
