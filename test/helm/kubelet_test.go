package helm

import (
	"cmp"
	"fmt"
	"maps"
	"net"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// This file does a kubelet's work with processes. A volume is a temporary folder, a container port is a free port on
// loopback, and a Service is the first pod that it selects. Everything else comes from the API server's objects.

type podSpec struct {
	Metadata struct {
		Name   string
		Labels map[string]string
	}
	Spec struct {
		InitContainers, Containers []container
		Volumes                    []volume
	}
}

type container struct {
	Name, Image string
	Args        []string
	Env         []struct {
		Name, Value string
		ValueFrom   struct {
			FieldRef     struct{ FieldPath string }
			SecretKeyRef struct{ Name, Key string }
		}
	}
	Ports []struct {
		Name          string
		ContainerPort int
	}
	VolumeMounts                                []struct{ Name, MountPath string }
	StartupProbe, LivenessProbe, ReadinessProbe *probe
	Lifecycle                                   struct {
		PreStop struct{ Exec struct{ Command []string } }
	}
}

type probe struct {
	HTTPGet struct{ Path, Port, Scheme string }
}

type volume struct {
	Name                  string
	ConfigMap             struct{ Name string }
	PersistentVolumeClaim struct{ ClaimName string }
	Projected             struct {
		Sources []struct {
			Secret struct {
				Name  string
				Items []struct{ Key, Path string }
			}
		}
	}
}

type node struct {
	*namespace
	pods   []*pod
	images map[string]string // the binary in each image; any other image has this code
}

type pod struct {
	podSpec
	node      *node
	dir       string
	addresses map[string]string // by the number and by the name of a container port
	processes map[string]*process
}

func (p *pod) containers() []container {
	return slices.Concat(p.Spec.InitContainers, p.Spec.Containers)
}

// admit has the API server check a pod, and prepares to run it.
func (n *node) admit(t *testing.T, manifest object) *pod {
	t.Helper()
	p := &pod{node: n, dir: t.TempDir(), addresses: map[string]string{}, processes: map[string]*process{}}
	n.create(t, n.path("pods?dryRun=All&fieldValidation=Strict"), manifest, &p.podSpec)
	for _, c := range p.containers() {
		for _, port := range c.Ports {
			address := freeAddress(t, n.loopback)
			p.addresses[port.Name], p.addresses[strconv.Itoa(port.ContainerPort)] = address, address
		}
	}
	n.pods = append(n.pods, p)
	return p
}

// replica admits one more pod of a Deployment.
func (n *node) replica(t *testing.T, deployment string) *pod {
	t.Helper()
	var stored struct{ Spec struct{ Template object } }
	n.get(t, "/apis/apps/v1/namespaces/"+n.name+"/deployments/"+deployment, &stored)
	stored.Spec.Template["metadata"].(object)["generateName"] = deployment + "-"
	return n.admit(t, stored.Spec.Template)
}

// resolve returns the address behind a Service's port.
func (n *node) resolve(t *testing.T, name, port string) string {
	t.Helper()
	var service struct {
		Spec struct {
			Selector map[string]string
			Ports    []struct {
				Port       int
				TargetPort string
			}
		}
	}
	n.get(t, n.path("services/"+name), &service)
	for _, p := range n.pods {
		for _, exposed := range service.Spec.Ports {
			if strconv.Itoa(exposed.Port) == port && selects(service.Spec.Selector, p.Metadata.Labels) {
				return p.addresses[exposed.TargetPort]
			}
		}
	}
	t.Fatalf("no pod is behind %s:%s", name, port)
	return ""
}

func selects(selector, labels map[string]string) bool {
	for key, value := range selector {
		if labels[key] != value {
			return false
		}
	}
	return true
}

// syncVolumes writes the volumes' files as the API server now has them.
func (p *pod) syncVolumes(t *testing.T) {
	t.Helper()
	for _, v := range p.Spec.Volumes {
		files := map[string]string{".keep": ""}
		if name := v.PersistentVolumeClaim.ClaimName; name != "" {
			p.node.get(t, p.node.path("persistentvolumeclaims/"+name), &object{})
		}
		if name := v.ConfigMap.Name; name != "" {
			var configMap struct{ Data map[string]string }
			p.node.get(t, p.node.path("configmaps/"+name), &configMap)
			maps.Copy(files, configMap.Data)
		}
		for _, source := range v.Projected.Sources {
			for _, item := range source.Secret.Items {
				files[item.Path] = p.node.secret(t, source.Secret.Name, item.Key)
			}
		}
		for name, text := range files {
			writeFile(t, filepath.Join(p.dir, v.Name, name), text)
		}
	}
}

// start runs the containers, sidecars first, and waits until every probe passes.
func (p *pod) start(t *testing.T) *pod {
	t.Helper()
	p.syncVolumes(t)
	for _, c := range p.containers() {
		p.processes[c.Name] = p.exec(t, c, c.Args, true)
	}
	for _, c := range p.containers() {
		for _, probe := range []*probe{c.StartupProbe, c.LivenessProbe, c.ReadinessProbe} {
			if probe != nil {
				url := strings.ToLower(probe.HTTPGet.Scheme) + "://" + p.addresses[probe.HTTPGet.Port] + probe.HTTPGet.Path
				p.processes[c.Name].waitUntilServes(t, p.node.client, url, "")
			}
		}
	}
	return p
}

// preStop starts a container's hook. Kubernetes expands no variables in one.
func (p *pod) preStop(t *testing.T, c container) *process {
	t.Helper()
	command := c.Lifecycle.PreStop.Exec.Command
	if command[0] != "/kvrouter" {
		t.Fatalf("the image has no %s", command[0])
	}
	return p.exec(t, c, command[1:], false)
}

func (p *pod) exec(t *testing.T, c container, args []string, expand bool) *process {
	t.Helper()
	var env, references []string
	for _, variable := range c.Env {
		value, from := p.relocate(t, c, variable.Value), variable.ValueFrom
		if from.SecretKeyRef.Name != "" {
			value = p.node.secret(t, from.SecretKeyRef.Name, from.SecretKeyRef.Key)
		} else if from.FieldRef.FieldPath != "" {
			value = map[string]string{"metadata.name": p.Metadata.Name, "status.podIP": p.node.loopback}[from.FieldRef.FieldPath]
		}
		env = append(env, variable.Name+"="+value)
		if expand {
			references = append(references, "$("+variable.Name+")", value)
		}
	}
	local := make([]string, len(args))
	for i, arg := range args {
		local[i] = p.relocate(t, c, strings.NewReplacer(references...).Replace(arg))
	}
	return start(t, cmp.Or(p.node.images[c.Image], binary), local, append(env, "HOME=/nonexistent", "TMPDIR="+p.dir))
}

var (
	absolutePath   = regexp.MustCompile(`^(--[a-z-]+=)?(/.*)$`)
	listenAddress  = regexp.MustCompile(`^(--[a-z-]+=):(\d+)$`)
	networkAddress = regexp.MustCompile(`^(.*://)(\[[0-9a-f:]+\]|[a-z0-9.-]+):(\d+)(.*)$`)
)

// relocate turns a path or an address inside a container into this machine's. A path outside every volume fails the
// test, because the root file system is read-only, and so does an address that leads to no pod.
func (p *pod) relocate(t *testing.T, c container, text string) string {
	t.Helper()
	own := func(port string) string {
		if p.addresses[port] == "" {
			t.Fatalf("%s: the pod declares no port %s", text, port)
		}
		return p.addresses[port]
	}
	if parts := absolutePath.FindStringSubmatch(text); parts != nil && parts[2] != "/dev/stdout" {
		for _, mount := range c.VolumeMounts {
			if rest, inside := strings.CutPrefix(parts[2]+"/", mount.MountPath+"/"); inside {
				return parts[1] + filepath.Join(p.dir, mount.Name, rest)
			}
		}
		t.Fatalf("%s is in no volume of the container %s", text, c.Name)
	}
	if parts := listenAddress.FindStringSubmatch(text); parts != nil {
		return parts[1] + own(parts[2])
	}
	if parts := networkAddress.FindStringSubmatch(text); parts != nil {
		before, host, port, after := parts[1], parts[2], parts[3], parts[4]
		if service, ok := strings.CutSuffix(host, fmt.Sprintf(".%s.svc", p.node.name)); ok {
			return before + p.node.resolve(t, service, port) + after
		}
		if host+":"+port != net.JoinHostPort(p.node.loopback, port) {
			t.Fatalf("%s is neither a Service nor the pod itself", text)
		}
		return before + own(port) + after
	}
	return text
}
