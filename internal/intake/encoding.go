package intake

import (
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"runtime"
	"strings"

	"github.com/klauspost/compress/zstd"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

// Encodings lists those that a body may have, as in an Accept-Encoding header.
const Encodings = "gzip, zstd"

// maxZstdWindow is what RFC 9659 allows over HTTP.
const maxZstdWindow = 8 << 20

// A Decoder returns what a compressed body holds, within the limit on a body. It takes that from the share as it grows.
type Decoder func(l Limits, compressed []byte, share *Share) ([]byte, error)

// DecoderFor returns the Decoder for the values of a Content-Encoding header, or nil if the body is plain.
func DecoderFor(header []string) (Decoder, error) {
	switch encoding := strings.ToLower(strings.Join(header, ", ")); encoding {
	case "", "identity":
		return nil, nil
	case "gzip", "x-gzip":
		return decodeGzip, nil
	case "zstd":
		return decodeZstd, nil
	default:
		return nil, apierror.New(apierror.UnsupportedEncoding, "unsupported_encoding",
			"a body compressed as %.100q is not accepted; send it plain, or with one of: %s", encoding, Encodings)
	}
}

func decodeGzip(l Limits, compressed []byte, share *Share) ([]byte, error) {
	reader, err := gzip.NewReader(bytes.NewReader(compressed))
	if err != nil {
		return nil, corrupt("gzip", err)
	}
	return l.decode("gzip", reader, share)
}

// zstdTurns bounds the decoders' windows, which no share pays for. Decoding waits for nothing but a core.
var zstdTurns = make(chan struct{}, runtime.GOMAXPROCS(0))

func decodeZstd(l Limits, compressed []byte, share *Share) ([]byte, error) {
	zstdTurns <- struct{}{}
	defer func() { <-zstdTurns }()
	reader, err := zstd.NewReader(bytes.NewReader(compressed), zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow))
	if err != nil {
		return nil, corrupt("zstd", err)
	}
	defer reader.Close()
	return l.decode("zstd", reader, share)
}

func (l Limits) decode(encoding string, reader io.Reader, share *Share) ([]byte, error) {
	data, err := l.fill(reader, -1, share, func() {})
	switch {
	case err == nil || isRefusal(err):
		return data, err
	case errors.Is(err, zstd.ErrWindowSizeExceeded) || errors.Is(err, zstd.ErrDecoderSizeExceeded):
		return nil, apierror.Invalid("", "the request body's zstd window is over 8 MiB; compress it at level 19 or less, without --long")
	}
	return nil, corrupt(encoding, err)
}

func corrupt(encoding string, err error) error {
	return apierror.Invalid("", "the request body is not the %s that its Content-Encoding says: %v", encoding, err)
}
