package helm

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
)

// This file does a container runtime's work: it runs a pod's container from the image's root, with nothing relocated.

const (
	imageFile = "../../bin/kvrouter.oci.tar"
	imageUser = 65532
	tokenDir  = "/var/run/secrets/kubernetes.io/serviceaccount"
	// outerUser is set inside the namespaces, to the id of whoever runs the test.
	outerUser = "KVROUTER_TEST_OUTER_USER"
)

// isolate runs the test again with a network and mounts of its own, and reports whether this is that run.
// The network has no route out. Its loopback has podNetwork too, since an EndpointSlice refuses 127.0.0.1.
func isolate(t *testing.T) bool {
	if os.Getenv(outerUser) != "" {
		run(t, "ip", "link", "set", "lo", "up")
		run(t, "ip", "address", "add", podNetwork+"1/24", "dev", "lo")
		return true
	}
	tool(t, "helm")
	args := []string{"--net", "--mount", os.Args[0], "-test.v", "-test.timeout=8m", "-test.run=^" + t.Name() + "$"}
	if os.Getuid() != 0 {
		args = slices.Insert(args, 0, "--map-root-user")
	}
	command := exec.CommandContext(t.Context(), "unshare", args...)
	command.Env = append(os.Environ(), fmt.Sprint(outerUser, "=", os.Getuid()), "PATH="+os.Getenv("PATH")+":/usr/sbin:/sbin")
	output, err := command.CombinedOutput()
	if err != nil || !strings.Contains(string(output), "--- PASS: "+t.Name()) {
		t.Errorf("in its namespaces, the test ended with %v", err)
	}
	t.Log(strings.ReplaceAll("\n"+string(output), "\n", "\n| "))
	return false
}

func run(t *testing.T, program string, args ...string) string {
	t.Helper()
	output, err := exec.CommandContext(t.Context(), program, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %v: %v\n%s", program, args, err, output)
	}
	return string(output)
}

type image struct {
	root   string
	Config struct {
		User            string
		Entrypoint, Env []string
	}
}

// unpackImage has crane check the image and make its root, and follows the OCI index to its settings.
func unpackImage(t *testing.T) *image {
	crane, i := os.Getenv("KVROUTER_CRANE"), &image{root: t.TempDir()}
	run(t, crane, "validate", "--tarball", imageFile)
	run(t, "sh", "-c", `"$0" export - - < "$1" | tar -x -p --no-same-owner -C "$2"`, crane, imageFile, i.root)
	check(t, os.Chmod(i.root, 0o755))
	read := func(name string, into any) {
		check(t, json.Unmarshal([]byte(run(t, "tar", "-xOf", imageFile, name)), into))
	}
	type blob struct{ Digest string }
	path := func(b blob) string { return "blobs/" + strings.Replace(b.Digest, ":", "/", 1) }
	var index struct{ Manifests []blob }
	var manifest struct{ Config blob }
	read("index.json", &index)
	read(path(index.Manifests[0]), &manifest)
	read(path(manifest.Config), i)
	if want := fmt.Sprintf("%d:%[1]d", imageUser); i.Config.User != want {
		t.Errorf("the image's user is %q, want %s", i.Config.User, want)
	}
	for _, name := range []string{"etc/ssl/certs/ca-certificates.crt", "usr/share/zoneinfo/Asia/Tokyo"} {
		_, err := os.Stat(filepath.Join(i.root, name))
		check(t, err)
	}
	return i
}

func bind(t *testing.T, from, to string, readOnly bool) {
	t.Helper()
	run(t, "mount", "--rbind", from, to)
	t.Cleanup(func() { _ = syscall.Unmount(to, syscall.MNT_DETACH) }) // an outer mount may have taken it along
	if readOnly {
		run(t, "mount", "-o", "remount,bind,ro", to)
	}
}

// mountToken fills the volume that the API server adds to a pod which asks for its service account's token.
func (p *pod) mountToken(t *testing.T, c container, account string) (token string) {
	for _, mount := range c.VolumeMounts {
		if mount.MountPath == tokenDir {
			var issued struct{ Status struct{ Token string } }
			p.node.create(t, p.node.path("serviceaccounts/"+account+"/token"), object{"spec": object{}}, &issued)
			for name, text := range map[string]string{"token": issued.Status.Token, "ca.crt": p.node.cert, "namespace": p.node.name} {
				writeFile(t, filepath.Join(p.dir, mount.Name, name), text)
			}
			return issued.Status.Token
		}
	}
	t.Fatal("the pod has no service account token")
	return ""
}

// run starts a container as the image's user, on a read-only root. Its volumes must have been written.
func (i *image) run(t *testing.T, p *pod, c container) *process {
	// Volumes are open to the pod's user.
	check(t, filepath.WalkDir(p.dir, func(path string, _ fs.DirEntry, err error) error { return errors.Join(err, os.Chmod(path, 0o777)) }))
	mounts := map[string]string{"/proc": "/proc"}
	for _, mount := range c.VolumeMounts {
		mounts[mount.MountPath] = filepath.Join(p.dir, mount.Name)
	}
	for path := range mounts {
		check(t, os.MkdirAll(i.root+path, 0o755))
	}
	bind(t, i.root, i.root, true)
	for path, from := range mounts {
		bind(t, from, i.root+path, strings.HasPrefix(path, "/etc/") || path == tokenDir)
	}
	if err := os.WriteFile(i.root+"/file", nil, 0o600); !errors.Is(err, syscall.EROFS) {
		t.Fatalf("a write to the root gives %v", err)
	}

	server, err := url.Parse(p.node.url)
	check(t, err)
	env := append(i.Config.Env, "KUBERNETES_SERVICE_HOST="+server.Hostname(), "KUBERNETES_SERVICE_PORT="+server.Port())
	for _, variable := range c.Env {
		env = append(env, variable.Name+"="+variable.Value)
	}
	// Only root has a second id to give. Anyone else lends their own.
	ids := []syscall.SysProcIDMap{{ContainerID: imageUser, HostID: 0, Size: 1}}
	if os.Getenv(outerUser) == "0" {
		ids[0].HostID = imageUser
	}
	command := exec.Command(i.Config.Entrypoint[0], slices.Concat(i.Config.Entrypoint[1:], c.Args)...)
	command.Dir, command.Stdin = "/", strings.NewReader("")
	command.SysProcAttr = &syscall.SysProcAttr{
		Chroot: i.root, Cloneflags: syscall.CLONE_NEWUSER, UidMappings: ids, GidMappings: ids,
		Credential: &syscall.Credential{Uid: imageUser, Gid: imageUser, NoSetGroups: true},
	}
	return startCommand(t, command, env)
}
