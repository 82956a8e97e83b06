package access

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"

	"go.uber.org/zap"
)

// ServerTLS returns a configuration whose certificate follows its files, or nil if both paths are empty.
// While only one of the two files has been replaced, the old pair stays in use.
func ServerTLS(certFile, keyFile string, log *zap.Logger) (*tls.Config, error) {
	if certFile == "" && keyFile == "" {
		return nil, nil
	}
	if certFile == "" || keyFile == "" {
		return nil, errors.New("TLS needs both a certificate file and a key file")
	}
	pair, err := watch("TLS certificate and key", log, parseKeyPair, certFile, keyFile)
	if err != nil {
		return nil, err
	}
	return &tls.Config{
		MinVersion:     tls.VersionTLS12,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return pair.current(), nil },
	}, nil
}

func parseKeyPair(contents [][]byte) (*tls.Certificate, error) {
	certificate, err := tls.X509KeyPair(contents[0], contents[1])
	return &certificate, err
}

// ClientTLS returns a configuration that trusts only the authorities in a PEM file, or nil for an empty path.
// The file is read once.
func ClientTLS(caFile string) (*tls.Config, error) {
	if caFile == "" {
		return nil, nil
	}
	data, err := ReadText(caFile)
	if err != nil {
		return nil, fmt.Errorf("CA file: %w", err)
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(data) {
		return nil, fmt.Errorf("CA file %s holds no PEM certificate", caFile)
	}
	return &tls.Config{MinVersion: tls.VersionTLS12, RootCAs: roots}, nil
}

// RequireClientCertificates returns a copy of a server's configuration that admits only the clients which an authority
// in a PEM file vouches for. With an empty path, it returns the configuration itself. The file is read once.
func RequireClientCertificates(server *tls.Config, caFile string) (*tls.Config, error) {
	if caFile == "" {
		return server, nil
	}
	if server == nil {
		return nil, errors.New("a client can show a certificate only over TLS; add --tls-cert or --ext-proc-self-signed")
	}
	trust, err := ClientTLS(caFile)
	if err != nil {
		return nil, err
	}
	server = server.Clone()
	server.ClientAuth, server.ClientCAs = tls.RequireAndVerifyClientCert, trust.RootCAs
	return server, nil
}
