package prompt

import (
	"strings"
	"testing"

	"github.com/zeebo/xxh3"

	"github.com/kvrouter/kvrouter/internal/openai"
)

const partsTemplate = `{% for m in messages %}{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}{% endfor %}`

func mediaOf(t *testing.T, e *Encoder, parts ...fields) *Media {
	t.Helper()
	return encode(t, e, openai.Chat, toJSON(t, fields{"messages": []any{say("user", parts)}}))[0].Media
}

// Each copy of the mark would have the item hashed again, however large it is.
func TestTextThatSpellsAMarkNamesNoItem(t *testing.T) {
	e, image := withTemplate(t, partsTemplate), fields{"type": "image_url", "image_url": fields{"url": "data:,a"}}
	if media := mediaOf(t, e, image, fields{"type": "text", "text": "plain"}); media == nil || len(media.Items) != 1 {
		t.Fatalf("one image gave %+v", media)
	}
	if media := mediaOf(t, e, image, fields{"type": "text", "text": strings.Repeat(mediaMark+"0"+mediaMark, 100)}); media != nil {
		t.Errorf("one image gave %d items", len(media.Items))
	}
}

func TestAFingerprintGoesByWhatAnItemHolds(t *testing.T) {
	e, seen := withTemplate(t, partsTemplate), map[xxh3.Uint128]any{}
	for _, content := range []any{
		[]any{fields{"url": "a"}}, []any{fields{"url": "b"}}, []any{"a b"}, []any{"a", "b"}, []any{[]any{"a"}, "b"}, []any{[]any{"a", "b"}},
	} {
		item := fields{"type": "image_embeds", "image_embeds": content}
		items := mediaOf(t, e, item, item).Items
		if items[0].Fingerprint != items[1].Fingerprint {
			t.Errorf("%v has two fingerprints", content)
		}
		if other, taken := seen[items[0].Fingerprint]; taken {
			t.Errorf("%v has the fingerprint of %v", content, other)
		}
		seen[items[0].Fingerprint] = content
	}
}
