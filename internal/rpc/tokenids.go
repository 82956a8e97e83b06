package rpc

import (
	"bytes"
	"encoding/json"
	"io"
	"math"
	"slices"
	"sync"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
)

// promptJSON is the gateway's JSON with a short cut for token_ids, which are nearly all of a
// query's bytes, and which protojson reads far slower than a plain loop.
// Anything unusual is left to the gateway, so it alone decides what is an error.
type promptJSON struct{ *runtime.JSONPb }

func (m promptJSON) NewDecoder(body io.Reader) runtime.Decoder {
	return &promptDecoder{gateway: m.JSONPb, body: body}
}

type promptDecoder struct {
	gateway *runtime.JSONPb
	body    io.Reader
	general runtime.Decoder // nil while the short cut has sufficed
}

var bodies = sync.Pool{New: func() any { return new(bytes.Buffer) }}

const maxPooledBody = 2 << 20

func (d *promptDecoder) Decode(v any) error {
	var ids *[]uint32
	switch in := v.(type) {
	case *pb.QueryRequest:
		ids = &in.TokenIds
	case *pb.ReserveRequest:
		ids = &in.TokenIds
	}
	if ids != nil {
		read := bodies.Get().(*bytes.Buffer)
		if _, err := read.ReadFrom(d.body); err == nil && decodePlain(read.Bytes(), v.(proto.Message), ids) {
			if read.Reset(); read.Cap() <= maxPooledBody {
				bodies.Put(read)
			}
			return nil
		}
		d.body = io.MultiReader(read, d.body) // a body that failed fails again
	}
	d.general = d.gateway.NewDecoder(d.body)
	return d.general.Decode(v)
}

// Token is how the gateway looks for text after the body's object.
func (d *promptDecoder) Token() (json.Token, error) {
	if general, ok := d.general.(interface{ Token() (json.Token, error) }); ok {
		return general.Token()
	}
	return nil, io.EOF
}

// decodePlain reads the list itself, and gives protojson the body with the list emptied. A request has
// no nested object and no unknown key, so if protojson accepts that, the list was that of token_ids.
func decodePlain(body []byte, message proto.Message, ids *[]uint32) bool {
	_, list, _ := bytes.Cut(body, []byte(`"token_ids":`))
	list, isList := bytes.CutPrefix(bytes.TrimPrefix(list, []byte(" ")), []byte("["))
	end := bytes.IndexByte(list, ']')
	if !isList || end < 0 || protojson.Unmarshal(slices.Concat(body[:len(body)-len(list)], list[end:]), message) != nil {
		return false
	}
	*ids = parseIDs(list[:end+1])
	return *ids != nil
}

// parseIDs reads "1,2, 3]", and returns nil for any other way to write numbers.
func parseIDs(list []byte) []uint32 {
	// A hostile list of commas must not get four bytes for each.
	ids := make([]uint32, 0, min(bytes.Count(list, []byte(","))+1, len(list)/2))
	for i := 0; i < len(list); i++ {
		if list[i] == ' ' {
			i++
		}
		start, id := i, uint64(0)
		for ; list[i]-'0' < 10; i++ {
			id = id*10 + uint64(list[i]-'0')
		}
		digits := i - start
		if digits == 0 || digits > 10 || id > math.MaxUint32 || (list[start] == '0' && digits > 1) || (list[i] != ',' && list[i] != ']') {
			return nil
		}
		ids = append(ids, uint32(id))
	}
	return ids
}
