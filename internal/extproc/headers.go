package extproc

import (
	"net/http"
	"slices"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	extprocv3 "github.com/envoyproxy/go-control-plane/envoy/service/ext_proc/v3"
)

// isGatewaysOwn reports whether a header is about the gateway's connections and routes, and so not the picker's to change.
func isGatewaysOwn(name string) bool {
	return strings.HasPrefix(name, "X-Envoy-") || strings.HasPrefix(name, "X-Forwarded-") ||
		name == "Forwarded" || name == "Connection" || name == "Transfer-Encoding" || name == "Te"
}

// mutation returns the changes that turn the headers which the gateway has into those wanted.
func mutation(has, wanted http.Header) *extprocv3.HeaderMutation {
	changes := &extprocv3.HeaderMutation{}
	for name := range has {
		if len(wanted[name]) == 0 && !isGatewaysOwn(name) {
			changes.RemoveHeaders = append(changes.RemoveHeaders, strings.ToLower(name))
		}
	}
	for name, values := range wanted {
		if len(values) > 0 && !slices.Equal(values, has[name]) && !isGatewaysOwn(name) {
			set(changes, name, strings.Join(values, ", "))
		}
	}
	return changes
}

func set(changes *extprocv3.HeaderMutation, name, value string) {
	changes.SetHeaders = append(changes.SetHeaders, &corev3.HeaderValueOption{
		Header:       &corev3.HeaderValue{Key: strings.ToLower(name), RawValue: []byte(value)},
		AppendAction: corev3.HeaderValueOption_OVERWRITE_IF_EXISTS_OR_ADD,
	})
}

// headersReply leaves the gateway's choice of route alone: it may rest on a header, such as the client's key, that is now removed.
func headersReply(changes *extprocv3.HeaderMutation) *extprocv3.HeadersResponse {
	return &extprocv3.HeadersResponse{Response: &extprocv3.CommonResponse{HeaderMutation: changes}}
}
