// Package openai reads and edits the bodies of OpenAI-style APIs without re-encoding them.
//
// A Request is a read-only view of the client's bytes and is safe to share. The
// other types belong to one goroutine at a time. Nothing here does I/O of its own.
package openai
