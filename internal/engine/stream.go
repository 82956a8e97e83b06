package engine

import (
	"encoding/binary"
	"errors"
	"math"
	"net"
	"net/url"
	"strconv"
	"strings"
)

// ForRank returns the stream of a later rank, given rank 0's. Engines add the rank to each port.
func (s Stream) ForRank(rank int) Stream {
	return Stream{Events: addToPort(s.Events, rank), Replay: addToPort(s.Replay, rank)}
}

// From returns the stream as it is dialled by someone who reaches the engine at
// engineURL: a wildcard host, which the engine binds, becomes the URL's host.
func (s Stream) From(engineURL string) Stream { return s.atEngine(engineURL, isWildcard) }

// AdvertisedBy is From for a stream that the engine itself has named. A remote
// engine's loopback is not ours, where another engine may be publishing.
func (s Stream) AdvertisedBy(engineURL string) Stream {
	return s.atEngine(engineURL, func(host, engineHost string) bool {
		return isWildcard(host, engineHost) || isLoopback(host) && !isLoopback(engineHost)
	})
}

func isWildcard(host, _ string) bool {
	return host == "*" || host == "" || net.ParseIP(host).IsUnspecified()
}

func isLoopback(host string) bool { return host == "localhost" || net.ParseIP(host).IsLoopback() }

func (s Stream) atEngine(engineURL string, replace func(host, engineHost string) bool) Stream {
	parsed, err := url.Parse(engineURL)
	if err != nil {
		return s
	}
	for _, endpoint := range []*string{&s.Events, &s.Replay} {
		if host, port, ok := splitTCP(*endpoint); ok && replace(host, parsed.Hostname()) {
			*endpoint = joinTCP(parsed.Hostname(), port)
		}
	}
	return s
}

func splitTCP(endpoint string) (host string, port int, ok bool) {
	address, ok := strings.CutPrefix(endpoint, "tcp://")
	colon := strings.LastIndexByte(address, ':')
	if !ok || colon < 0 {
		return "", 0, false
	}
	port, err := strconv.Atoi(address[colon+1:])
	return strings.Trim(address[:colon], "[]"), port, err == nil
}

func joinTCP(host string, port int) string {
	return "tcp://" + net.JoinHostPort(host, strconv.Itoa(port))
}

func addToPort(endpoint string, n int) string {
	if host, port, ok := splitTCP(endpoint); ok {
		return joinTCP(host, port+n)
	}
	if n > 0 {
		return "" // only TCP endpoints serve several ranks
	}
	return endpoint
}

// ReplayRequest returns the frames that ask for every kept batch from a sequence on.
func ReplayRequest(from uint64) [][]byte {
	return [][]byte{{}, binary.BigEndian.AppendUint64(nil, from)}
}

// EndOfReplay is the sequence of the message that closes a replay.
const EndOfReplay = math.MaxUint64

// ParseFrames reads a published or replayed message. What precedes the last two
// frames differs between engines and releases, and does not matter.
func ParseFrames(frames [][]byte) (Message, error) {
	if len(frames) < 2 || len(frames[len(frames)-2]) != 8 {
		return Message{}, errors.New("a message does not end in an 8-byte sequence and a payload")
	}
	return Message{Sequence: binary.BigEndian.Uint64(frames[len(frames)-2]), Payload: frames[len(frames)-1]}, nil
}
