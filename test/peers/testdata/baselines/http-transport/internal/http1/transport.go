package http1

import "net/http"

func New(standard *http.Transport) *http.Transport { return standard }
