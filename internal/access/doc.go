// Package access decides who may do what: tenants and their keys on the client port, tokens and their roles on the
// admin and gRPC ports, and the secrets and certificates that the process itself presents.
//
// Everything here is safe for concurrent use and starts no goroutine. A value that comes from a file looks at the
// file again when it is used, at most once a second. A broken edit keeps the last good contents.
package access
