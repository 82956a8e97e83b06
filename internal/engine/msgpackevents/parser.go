package msgpackevents

import (
	"errors"
	"fmt"

	"github.com/tinylib/msgp/msgp"

	"github.com/kvrouter/kvrouter/internal/block"
	"github.com/kvrouter/kvrouter/internal/engine"
)

// The fields of each type of event, in the order of the array layout.
var (
	storedFields = []string{
		"block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium",
		"lora_name", "extra_keys", "group_idx", "kv_cache_spec_kind", "kv_cache_spec_sliding_window",
	}
	removedFields = []string{"block_hashes", "medium", "group_idx"}
)

// parser reads one event.
type parser struct {
	reader
	batch   *engine.Batch
	event   *engine.Event
	details Details

	hasHashes                 bool
	beforeHashes, afterHashes int    // how many bytes of the payload were left
	elsewhere                 bool   // the blocks are not this worker's to use
	firstMedia                int    // a position among the tokens, or -1
	extraKeys                 []byte // read last, because their meaning depends on other fields

	groupKind  []byte
	window     int
	looksAhead bool // a block's hash covers tokens after it
}

// parse reports whether the event is one to keep.
func (p *parser) parse() bool {
	p.details.IsMap = p.next() == msgp.MapType
	var order []string
	switch string(p.typeName()) {
	case "BlockStored":
		p.event.Kind, order = engine.Stored, storedFields
	case "BlockRemoved":
		p.event.Kind, order = engine.Removed, removedFields
	case "AllBlocksCleared":
		p.event.Kind = engine.Cleared
	default:
		p.skip()
		return false
	}
	if p.details.IsMap {
		for n := p.pairs(); n > 0 && p.err == nil; n-- {
			p.field(string(p.text()))
		}
	} else {
		n := p.list() - 1
		p.skip()
		for i := 0; i < n && p.err == nil; i++ {
			if i < len(order) {
				p.field(order[i])
			} else {
				p.skip()
			}
		}
	}
	if order != nil && !p.hasHashes {
		p.fail(errors.New("an event has no block_hashes"))
	}
	if p.event.Kind == engine.Stored && p.err == nil {
		p.finishStore()
	} else {
		p.event.Tokens = nil
	}
	return !p.elsewhere
}

// typeName looks ahead for the event's type.
func (p *parser) typeName() []byte {
	ahead := p.reader
	found := false
	if p.details.IsMap {
		for n := ahead.pairs(); n > 0 && !found && ahead.err == nil; n-- {
			if found = string(ahead.text()) == "type"; !found {
				ahead.skip()
			}
		}
	} else {
		found = ahead.list() > 0
	}
	if name := ahead.text(); found && len(name) > 0 {
		return name
	}
	p.fail(errors.New("an event has no type"))
	return nil
}

func (p *parser) field(name string) {
	event, batch := p.event, p.batch
	switch name {
	case "block_hashes":
		start := len(batch.Hashes)
		p.beforeHashes = len(p.data)
		batch.Hashes = p.appendHashes(batch.Hashes)
		event.Hashes, p.hasHashes = batch.Hashes[start:], true
		p.afterHashes = len(p.data)
	case "parent_block_hash":
		if event.HasParent = !p.null(); event.HasParent {
			event.Parent = p.hash()
		}
	case "token_ids":
		start := len(batch.Tokens)
		batch.Tokens, p.firstMedia = p.appendTokens(batch.Tokens)
		event.Tokens = batch.Tokens[start:]
	case "block_size":
		event.BlockSize = p.count()
	case "lora_id":
		if p.details.HasAdapterID = !p.null(); p.details.HasAdapterID {
			p.details.AdapterID = p.integer()
		}
	case "medium":
		p.medium()
	case "lora_name":
		p.adapterOrMetadata()
	case "cache_salt":
		event.Salt = string(p.text())
	case "extra_keys":
		if p.details.HasExtraKeys = !p.null(); p.details.HasExtraKeys && !p.nulls() {
			p.extraKeys = p.raw()
		}
	case "group_idx":
		event.Group = p.count()
	case "kv_cache_spec_kind":
		p.groupKind = p.text()
	case "kv_cache_spec_sliding_window":
		p.window = p.count()
	case "lookahead_token_ids":
		p.looksAhead = p.next() == msgp.ArrayType
		p.skip()
	case "ownership":
		p.details.HasOwner = len(p.text()) > 0
	case "locality":
		p.elsewhere = string(p.text()) == "REMOTE" || p.elsewhere
	default:
		p.skip()
	}
}

func (p *parser) medium() {
	switch string(p.text()) {
	case "", "GPU", "gpu":
		p.event.Medium = engine.GPU
	case "CPU", "cpu", "CPU_PINNED":
		p.event.Medium = engine.CPU
	case "STORAGE", "DISK", "disk", "EXTERNAL":
		p.event.Medium = engine.Disk
	default:
		p.elsewhere = true
	}
}

// adapterOrMetadata reads the place where vLLM has the adapter's name and one
// generation of SGLang has a map that holds the salt.
func (p *parser) adapterOrMetadata() {
	if p.next() != msgp.MapType {
		p.event.Adapter = string(p.text())
		return
	}
	for n := p.pairs(); n > 0 && p.err == nil; n-- {
		if string(p.text()) == "cache_salt" {
			p.event.Salt = string(p.text())
		} else {
			p.skip()
		}
	}
}

// classifyGroup says whether a store's group keeps whole chains, and if not, what a hit needs of it.
func (p *parser) classifyGroup() {
	lookback := 0
	switch string(p.groupKind) {
	case "", "full_attention", "mla_attention", "sink_full_attention":
		return
	case "sliding_window", "sliding_window_mla":
		lookback = max(0, p.window-1) // the token that is computed is part of its own window
	case "mamba":
		lookback = 1 // the state at the hit's end
	}
	p.event.Sparse = true
	if !p.looksAhead { // otherwise the router cannot tell which of a block's hashes a prompt would look for
		p.event.Lookback = lookback
	}
}

// finishStore makes the tokens and hashes agree, or says why they cannot.
func (p *parser) finishStore() {
	p.classifyGroup()
	event := p.event
	tokens, whole := len(event.Tokens), len(event.Hashes)*event.BlockSize
	switch {
	case event.Sparse || tokens == 0 || event.Medium != engine.GPU && tokens != whole:
		event.Tokens = nil
		return
	case event.BlockSize == 0 || event.BlockSize > engine.MaxBlockSize || tokens <= whole-event.BlockSize:
		p.fail(fmt.Errorf("a store has %d tokens for %d blocks of %d", tokens, len(event.Hashes), event.BlockSize))
		return
	case tokens > whole: // some blocks were left out, and nothing says which
		event.Sparse, event.Tokens = true, nil
		return
	case tokens < whole: // the last block is not full
		event.Hashes, event.Tokens = event.Hashes[:len(event.Hashes)-1], event.Tokens[:whole-event.BlockSize]
	}
	text := len(event.Hashes)
	if p.firstMedia >= 0 {
		text = min(text, p.firstMedia/event.BlockSize)
	}
	if p.extraKeys != nil {
		text = p.readExtraKeys(text)
	}
	event.Media = len(event.Hashes) - text
	p.batch.ShowsSalt = p.batch.ShowsSalt || event.Salt != ""
	p.batch.ShowsAdapter = p.batch.ShowsAdapter || event.Adapter != ""
}

// readExtraKeys finds the salt and the media items, and returns how many of the first blocks
// hold nothing else. A block's keys are untagged, so only their order tells them apart: the
// adapter's name, media, and on a prompt's first block the salt.
func (p *parser) readExtraKeys(blocks int) int {
	firstItem := len(p.batch.Items)
	keys := reader{data: p.extraKeys}
	for i := range min(keys.list(), blocks) {
		items := keys.list()
		if items > 0 && p.event.Adapter != "" && keys.next() == msgp.StrType {
			keys.skip()
			items--
		}
		// An item is its identifier and its offset from the block, which is negative in the blocks after its first.
		for ; items > 0 && keys.next() == msgp.ArrayType; items-- {
			if keys.list() != 2 || keys.next() != msgp.StrType {
				return i
			}
			id := block.MediaID(keys.text())
			if offset := keys.integer(); offset < uint64(p.event.BlockSize) {
				p.batch.Items = append(p.batch.Items, block.MediaItem{Start: i*p.event.BlockSize + int(offset), ID: id})
				p.event.Items = p.batch.Items[firstItem:]
			}
		}
		if items == 1 && i == 0 && !p.event.HasParent && keys.next() == msgp.StrType {
			p.event.Salt = string(keys.text())
			items--
		}
		if items > 0 {
			return i
		}
	}
	if keys.err != nil {
		p.fail(fmt.Errorf("in extra_keys: %w", keys.err))
	}
	return blocks
}
