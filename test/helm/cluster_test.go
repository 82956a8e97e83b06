package helm

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/kvrouter/kvrouter/internal/access"
	"github.com/kvrouter/kvrouter/internal/access/accesstest"
)

type object = map[string]any

// cluster is an API server and its etcd. It has no controllers and no nodes.
type cluster struct {
	url, token, kubeconfig string
	// One certificate serves the API server and every release, and client trusts it.
	cert, key string
	client    *http.Client
	server    *process
}

func startCluster(t *testing.T) *cluster {
	etcd, apiServer := tool(t, "etcd"), tool(t, "kube-apiserver")
	dir, address := t.TempDir(), freeAddress(t, "127.0.0.1")
	c := &cluster{url: "https://" + address, token: rand.Text()}
	c.cert, c.key = accesstest.Certificate(t)
	certFile, keyFile := writeFile(t, filepath.Join(dir, "cert"), c.cert), writeFile(t, filepath.Join(dir, "key"), c.key)
	trust, err := access.ClientTLS(certFile)
	check(t, err)
	c.client = &http.Client{Transport: &http.Transport{TLSClientConfig: trust}, Timeout: patience}
	c.kubeconfig = writeFile(t, filepath.Join(dir, "kubeconfig"), fmt.Sprintf(`
clusters: [{name: test, cluster: {server: %q, certificate-authority: %q}}]
users: [{name: test, user: {token: %q}}]
contexts: [{name: test, context: {cluster: test, user: test}}]
current-context: test`, c.url, certFile, c.token))

	store, peer := "http://"+freeAddress(t, "127.0.0.1"), "http://"+freeAddress(t, "127.0.0.1")
	start(t, etcd, []string{
		"--data-dir=" + filepath.Join(dir, "etcd"), "--listen-client-urls=" + store, "--advertise-client-urls=" + store,
		"--listen-peer-urls=" + peer, "--initial-advertise-peer-urls=" + peer, "--initial-cluster=default=" + peer,
	}, nil).waitUntilServes(t, c.client, store+"/health", "")

	host, port, _ := net.SplitHostPort(address)
	c.server = start(t, apiServer, []string{
		"--etcd-servers=" + store, "--bind-address=" + host, "--advertise-address=" + host, "--secure-port=" + port,
		"--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24",
		"--tls-cert-file=" + certFile, "--tls-private-key-file=" + keyFile,
		"--service-account-issuer=" + c.url, "--service-account-key-file=" + certFile, "--service-account-signing-key-file=" + keyFile,
		"--authorization-mode=RBAC", "--token-auth-file=" + writeFile(t, filepath.Join(dir, "users"), c.token+",test,test,system:masters"),
	}, nil)
	c.server.waitUntilServes(t, c.client, c.url+"/readyz", c.token)
	return c
}

// create posts an object, and fills stored, if it is not nil, with what the server made of it.
func (c *cluster) create(t *testing.T, path string, value, stored any) {
	t.Helper()
	body, err := json.Marshal(value)
	check(t, err)
	status, reply := call(c.client, c.url+path, c.token, string(body))
	if status != http.StatusCreated {
		t.Fatalf("POST %s: %d %s", path, status, reply)
	}
	if stored != nil {
		check(t, json.Unmarshal([]byte(reply), stored))
	}
}

func (c *cluster) get(t *testing.T, path string, into any) {
	t.Helper()
	status, reply := call(c.client, c.url+path, c.token, "")
	if status != http.StatusOK {
		t.Fatalf("GET %s: %d %s", path, status, reply)
	}
	check(t, json.Unmarshal([]byte(reply), into))
}

// namespace is one in which the API server enforces a Pod Security Standard.
type namespace struct {
	*cluster
	name     string
	loopback string // the address of its pods
}

func (c *cluster) newNamespace(t *testing.T, name, standard, loopback string) *namespace {
	t.Helper()
	labels := object{"pod-security.kubernetes.io/enforce": standard}
	c.create(t, "/api/v1/namespaces", object{"metadata": object{"name": name, "labels": labels}}, nil)
	return &namespace{c, name, loopback}
}

func (n *namespace) path(rest string) string { return "/api/v1/namespaces/" + n.name + "/" + rest }

func (n *namespace) createSecret(t *testing.T, name string, data object) {
	t.Helper()
	n.create(t, n.path("secrets"), object{"metadata": object{"name": name}, "stringData": data}, nil)
}

func (n *namespace) secret(t *testing.T, name, key string) string {
	t.Helper()
	var secret struct{ Data map[string][]byte }
	n.get(t, n.path("secrets/"+name), &secret)
	if secret.Data[key] == nil {
		t.Fatalf("the Secret %s has no key %s", name, key)
	}
	return string(secret.Data[key])
}

func (n *namespace) helm(t *testing.T, args ...string) string {
	t.Helper()
	output, err := helm(t, append(args, "--kubeconfig", n.kubeconfig, "--namespace", n.name)...)
	if err != nil {
		t.Fatalf("helm %v: %v\n%s", args, err, output)
	}
	return output
}

// helm runs with none of the user's settings, so it knows no cluster unless it is given one.
func helm(t *testing.T, args ...string) (string, error) {
	t.Helper()
	command := exec.CommandContext(t.Context(), tool(t, "helm"), args...)
	command.Env = []string{"HOME=" + t.TempDir(), "KUBECONFIG=" + filepath.Join(t.TempDir(), "none")}
	output, err := command.CombinedOutput()
	return string(output), err
}

func valuesFile(t *testing.T, text string) string {
	return "--values=" + writeFile(t, filepath.Join(t.TempDir(), "values.yaml"), text)
}
