// Package api holds the description of kvrouter's admin API. The Go client is in kvrouter/v1.
package api

import _ "embed"

// OpenAPI describes the REST routes, in OpenAPI 2.0.
//
//go:embed kvrouter.swagger.json
var OpenAPI []byte
