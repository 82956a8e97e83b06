package rpc

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"io"
	"math/bits"
	"slices"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
)

// promptJSON is the gateway's JSON with short cuts for a query's token_ids and for its answer,
// on which protojson would spend most of the query's time.
// Anything unusual is left to the gateway, so it alone decides what is an error.
type promptJSON struct{ *runtime.JSONPb }

// heldBody is a request body that is already in memory.
type heldBody struct{ *bytes.Buffer }

func (heldBody) Close() error { return nil }

func (m promptJSON) NewDecoder(body io.Reader) runtime.Decoder {
	if held, ok := body.(heldBody); ok {
		return &promptDecoder{gateway: m.JSONPb, body: held}
	}
	return m.JSONPb.NewDecoder(body)
}

type promptDecoder struct {
	gateway *runtime.JSONPb
	body    heldBody
	general runtime.Decoder // nil while the short cut has sufficed
}

func (d *promptDecoder) Decode(v any) error {
	var ids *[]uint32
	switch in := v.(type) {
	case *pb.QueryRequest:
		ids = &in.TokenIds
	case *pb.ReserveRequest:
		ids = &in.TokenIds
	}
	if ids != nil && decodePlain(d.body.Bytes(), v.(proto.Message), ids) {
		d.body.Reset()
		return nil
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
	if !isList || end < 0 {
		return false
	}
	if rest := slices.Concat(body[:len(body)-len(list)], list[end:]); !decodeOnlyModel(rest, message) && protojson.Unmarshal(rest, message) != nil {
		return false
	}
	*ids = parseIDs(list[:end+1])
	return *ids != nil
}

// decodeOnlyModel reads the commonest query, which beside its emptied list has only a model with a plain name.
func decodeOnlyModel(body []byte, message proto.Message) bool {
	query, isQuery := message.(*pb.QueryRequest)
	for _, form := range [...]struct{ head, tail string }{
		{`{"model":"`, `","token_ids":[]}`}, {`{"model": "`, `", "token_ids": []}`}, // as Go and Python write it
	} {
		name, hasHead := bytes.CutPrefix(body, []byte(form.head))
		name, hasTail := bytes.CutSuffix(name, []byte(form.tail))
		if isQuery && hasHead && hasTail && !slices.ContainsFunc(name, needsCare) {
			query.Model = string(name)
			return true
		}
	}
	return false
}

// needsCare reports a byte that may not simply stand for itself in a JSON string.
func needsCare(c byte) bool { return c < ' ' || c > '~' || c == '"' || c == '\\' }

// parseIDs reads "1,2, 3]", and returns nil for any other way to write numbers, or one of over 7 digits.
// It takes a number as one word, since a loop over its digits would guess its length wrong half the time.
func parseIDs(list []byte) []uint32 {
	const ones = 0x0101010101010101
	// A list of bare commas must not get four bytes for each.
	ids := make([]uint32, 0, min(bytes.Count(list, []byte(","))+1, len(list)/2))
	for at := 0; at < len(list); at++ {
		if list[at] == ' ' {
			at++
		}
		word := wordAt(list, at) ^ (ones * '0') // a digit becomes its value, and all else 10 or more
		digits := bits.TrailingZeros64((word|(word+ones*(0x80-10)))&(ones*0x80)) / 8
		if at += digits; digits == 0 || digits == 8 || (byte(word) == 0 && digits > 1) || (list[at] != ',' && list[at] != ']') {
			return nil
		}
		word <<= 64 - 8*digits
		word = (word*10 + word>>8) & 0x00ff00ff00ff00ff
		word = (word*100 + word>>16) & 0x0000ffff0000ffff
		ids = append(ids, uint32(word*10_000+word>>32))
	}
	return ids
}

// wordAt returns the next 8 bytes, first byte lowest, and zeros past the end.
func wordAt(data []byte, at int) uint64 {
	if at+8 <= len(data) {
		return binary.LittleEndian.Uint64(data[at:])
	}
	var last [8]byte
	copy(last[:], data[at:])
	return binary.LittleEndian.Uint64(last[:])
}
