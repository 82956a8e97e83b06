package zmq

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
)

const (
	handshakeTimeout = 10 * time.Second

	// The first byte of a message from a SUB socket; the topic follows.
	cancelMark    = 0
	subscribeMark = 1
)

type socketType string

const (
	socketPub    socketType = "PUB"
	socketSub    socketType = "SUB"
	socketDealer socketType = "DEALER"
	socketRouter socketType = "ROUTER"
)

var validPeers = map[socketType][]socketType{
	socketPub:    {socketSub, "XSUB"},
	socketSub:    {socketPub, "XPUB"},
	socketDealer: {socketRouter, socketDealer, "REP"},
	socketRouter: {socketRouter, socketDealer, "REQ"},
}

// greeting is the signature, version 3.0 and the NULL mechanism (RFC 23).
var greeting = [64]byte{0: 0xFF, 9: 0x7F, 10: 3, 12: 'N', 'U', 'L', 'L'}

// handshake exchanges greetings and READY commands. The caller bounds its time.
func (c *Conn) handshake(kind socketType) error {
	if _, err := c.socket.Write(greeting[:]); err != nil {
		return err
	}
	if err := c.readGreeting(); err != nil {
		return err
	}
	ready := appendShortString(nil, "Socket-Type")
	ready = binary.BigEndian.AppendUint32(ready, uint32(len(kind)))
	if err := c.sendCommand("READY", append(ready, kind...)); err != nil {
		return err
	}
	peer, err := c.readReady()
	if err != nil {
		return err
	}
	if !slices.Contains(validPeers[kind], peer) {
		return fmt.Errorf("%w: the peer is a %.16q socket, and a %s needs a %s", ErrProtocol, peer, kind, validPeers[kind][0])
	}
	return nil
}

func (c *Conn) readGreeting() error {
	// The version is checked first, because other peers never send 64 bytes.
	const throughVersion = 11
	var got [len(greeting)]byte
	if _, err := io.ReadFull(c.reader, got[:throughVersion]); err != nil {
		return fmt.Errorf("no greeting, so this may not be a ZeroMQ socket: %w", err)
	}
	if got[0] != 0xFF || got[9]&1 == 0 {
		return fmt.Errorf("%w: the peer is not a ZeroMQ socket", ErrProtocol)
	}
	if got[10] < 3 {
		return fmt.Errorf("%w: the peer speaks a ZMTP older than 3.0", ErrProtocol)
	}
	if _, err := io.ReadFull(c.reader, got[throughVersion:]); err != nil {
		return err
	}
	if mechanism := bytes.TrimRight(got[12:32], "\x00"); string(mechanism) != "NULL" {
		return fmt.Errorf("%w: the peer wants %q security, and only NULL is supported", ErrProtocol, mechanism)
	}
	return nil
}

func (c *Conn) readReady() (socketType, error) {
	flags, body, err := c.readFrame(maxCommandSize)
	if err != nil {
		return "", fmt.Errorf("no READY command, so the socket may be of another type: %w", err)
	}
	name, properties, _ := cutShortString(body)
	if flags&flagCommand != 0 && name == "ERROR" {
		return "", peerError(properties)
	}
	if flags&flagCommand == 0 || name != "READY" {
		return "", fmt.Errorf("%w: the first frame is not a READY command", ErrProtocol)
	}
	for {
		key, rest, ok := cutShortString(properties)
		if !ok || len(rest) < 4 || uint64(binary.BigEndian.Uint32(rest)) > uint64(len(rest)-4) {
			return "", fmt.Errorf("%w: READY names no socket type", ErrProtocol)
		}
		end := 4 + int(binary.BigEndian.Uint32(rest))
		if strings.EqualFold(key, "Socket-Type") {
			return socketType(rest[4:end]), nil
		}
		properties = rest[end:]
	}
}

func peerError(data []byte) error {
	reason, _, _ := cutShortString(data)
	return fmt.Errorf("%w: the peer refused: %q", ErrProtocol, reason)
}

// A short string is a length byte and that many bytes.
func appendShortString(b []byte, s string) []byte {
	return append(append(b, byte(len(s))), s...)
}

func cutShortString(b []byte) (s string, rest []byte, ok bool) {
	if len(b) == 0 || int(b[0]) >= len(b) {
		return "", nil, false
	}
	end := 1 + int(b[0])
	return string(b[1:end]), b[end:], true
}
