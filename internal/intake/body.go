package intake

import (
	"errors"
	"io"
	"net/http"
	"os"
	"time"

	"github.com/kvrouter/kvrouter/internal/apierror"
)

// Limits bound one body.
type Limits struct {
	Bytes    int64
	Patience time.Duration // for the client to send the next bytes
}

// Expect starts the clock on a request's body. A handler calls it first, because the
// server reads even a body that is refused before it sends the refusal.
func (l Limits) Expect(request *http.Request, controller *http.ResponseController) {
	if request.ContentLength != 0 {
		_ = controller.SetReadDeadline(time.Now().Add(l.Patience)) // fails only once the connection has
	}
}

// Read returns the whole of an expected body. It takes from the share only as bytes
// arrive, so a client cannot hold the budget by announcing a length.
func (l Limits) Read(request *http.Request, controller *http.ResponseController, share *Share) ([]byte, error) {
	if request.ContentLength > l.Bytes {
		return nil, l.tooLarge()
	}
	data, err := l.fill(request.Body, request.ContentLength, share, func() { l.Expect(request, controller) })
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return nil, apierror.New(apierror.SlowCaller, "body_timeout", "the request body stopped arriving for %v", l.Patience)
	case isRefusal(err):
		return nil, err
	case err != nil:
		return nil, apierror.Invalid("", "the request body could not be read: %v", err)
	}
	// Left in place, the deadline would end the request while it waits for its answer.
	_ = controller.SetReadDeadline(time.Time{})
	return data, nil
}

// fill reads to the end, and calls progress before each further read. Its error is a refusal, or else the reader's.
func (l Limits) fill(reader io.Reader, announced int64, share *Share, progress func()) ([]byte, error) {
	var data []byte
	for size := int64(0); int64(len(data)) != announced; {
		if len(data) > 0 {
			progress()
		}
		if int64(len(data)) == size {
			size = l.nextSize(int64(len(data)), announced)
			// The byte past the limit, which shows a body to be too large, is free: the budget may equal the limit.
			if err := share.Take(min(size, l.Bytes) - int64(len(data))); err != nil {
				return nil, err
			}
			outgrown := data
			data = append(newBuffer(int(size)), data...)
			Recycle(outgrown)
		}
		n, err := reader.Read(data[len(data):size])
		if data = data[:len(data)+n]; int64(len(data)) > l.Bytes {
			return nil, l.tooLarge()
		}
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return nil, err
		}
	}
	return data, nil
}

func isRefusal(err error) bool {
	_, ok := errors.AsType[*apierror.Error](err)
	return ok
}

// nextSize is the room to make once have bytes have filled the last. announced is negative if unknown.
// A client that stalls holds at most four times what it has sent, and twice while that is a small part of its body.
func (l Limits) nextSize(have, announced int64) int64 {
	const firstPiece = 128 << 10
	if announced < 0 {
		return min(max(2*have, 16<<10), l.Bytes+1)
	}
	// The last steps are the long ones, which keeps all the copies together to three eighths of the body.
	size := announced
	for steps := 0; size > firstPiece; steps++ {
		smaller := (size + 1) / 2
		if steps < 2 {
			smaller = (size + 3) / 4
		}
		if smaller <= have {
			break
		}
		size = smaller
	}
	return size
}

func (l Limits) tooLarge() error {
	return apierror.New(apierror.TooLarge, "body_too_large", "the request body is larger than the limit of %d bytes", l.Bytes)
}
