package app

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strings"
	"time"

	"github.com/kvrouter/kvrouter/internal/router"
	"github.com/kvrouter/kvrouter/internal/worker"
)

// Ports are the addresses that a router listens on.
type Ports struct {
	HTTP  string `name:"http" default:"127.0.0.1:8080" placeholder:"ADDR" help:"Address for OpenAI clients."`
	Admin string `default:"127.0.0.1:8081" placeholder:"ADDR" help:"Address for the admin API, status page, metrics and probes."`
	GRPC  string `name:"grpc" default:"127.0.0.1:8082" placeholder:"ADDR" help:"Address for the admin API over gRPC."`
}

// CommonOptions are the flags of both a router and an agent.
type CommonOptions struct {
	Config    string `placeholder:"FILE" help:"YAML file with any of these flags as keys. Flags and variables win over it."`
	Model     string `placeholder:"NAME" help:"Name to serve the model under, for the workers whose agents run here. By default the engine's own."`
	StateDir  string `placeholder:"DIR" help:"Folder for checkpoints, adapter files and the embedded registry. Without it, none outlives the process."`
	LogLevel  string `default:"info" enum:"debug, info, warn, error" placeholder:"LEVEL" help:"One of ${enum}."`
	LogFormat string `default:"console" enum:"console, json" placeholder:"FORMAT" help:"One of ${enum}."`

	NATS          string `group:"NATS" name:"nats" placeholder:"URL" help:"NATS server to use; several with commas. A router without it embeds one."`
	Cluster       string `group:"NATS" default:"default" placeholder:"NAME" help:"Name that keeps this fleet apart from others on the same NATS."`
	NATSTokenFile string `group:"NATS" name:"nats-token-file" placeholder:"FILE" help:"File with the NATS token, which an embedded server then demands."`
	NATSCreds     string `group:"NATS" name:"nats-creds" placeholder:"FILE" help:"NATS credentials file."`
	NATSCA        string `group:"NATS" name:"nats-ca" placeholder:"FILE" help:"Certificate authority to trust for NATS; turns TLS on."`

	WorkerKeyFile  string        `group:"Security" placeholder:"FILE" help:"File with the API key that the engines demand."`
	WorkerCA       string        `group:"Security" name:"worker-ca" placeholder:"FILE" help:"Certificate authority to trust for https workers."`
	ConnectTimeout time.Duration `group:"Limits" default:"5s" placeholder:"TIME" help:"Time to connect to an engine."`

	LoraDir              string        `group:"Adapters" placeholder:"DIR" help:"Folder for adapter files, which the engine must see under the same path. By default under --state-dir."`
	LoraRoot             []string      `group:"Adapters" placeholder:"DIR" help:"Folder that file:// adapters must lie under; repeatable. By default any."`
	LoraMaxBytes         Bytes         `group:"Adapters" default:"8GiB" placeholder:"SIZE" help:"Largest adapter."`
	LoraStoreBytes       Bytes         `group:"Adapters" default:"32GiB" placeholder:"SIZE" help:"Size of --lora-dir past which unused copies are deleted."`
	LoraMaxLoaded        int           `group:"Adapters" default:"64" placeholder:"N" help:"Adapters in one engine at once."`
	LoraGrace            time.Duration `group:"Adapters" default:"10m" placeholder:"TIME" help:"How long an unused adapter stays loaded."`
	LoraFetchTimeout     time.Duration `group:"Adapters" default:"5m" placeholder:"TIME" help:"Time for one fetch and load."`
	LoraAllowPickle      bool          `group:"Adapters" help:"Accept pickled weights, which can run code in the engine."`
	LoraSkipBaseCheck    bool          `group:"Adapters" help:"Load an adapter whatever base model its adapter_config.json names."`
	LoraInstanceMetadata bool          `group:"Adapters" help:"Let S3 credentials come from the cloud's metadata service."`

	configWarning string
}

// AgentOptions are the flags of an agent.
type AgentOptions struct {
	Worker    string `placeholder:"SPEC" help:"The engine, as URL[,key=value...] with the keys name, engine, role, events, replay, peer and block-size."`
	Advertise string `placeholder:"URL" help:"URL at which routers reach the engine. By default the one in --worker."`
	Admin     string `placeholder:"ADDR" help:"Address for /healthz and /readyz. By default none."`
	CommonOptions
}

// ServeOptions are the flags of a router.
type ServeOptions struct {
	Worker       []string `sep:"none" placeholder:"SPEC" help:"A worker, as URL[,key=value...] with the keys name, engine, role, events, replay, peer and block-size; repeatable."`
	Discover     []string `sep:"none" placeholder:"SOURCE" help:"Where to find workers: file:///PATH, dns://NAME:PORT or k8s://NAMESPACE/SERVICE. The last two take a worker's keys after commas. Repeatable."`
	Tokenizer    string   `placeholder:"DIR|HUB_ID" help:"The model's tokenizer and chat template. By default the one that the engine names."`
	ChatTemplate string   `placeholder:"FILE" help:"Jinja file that replaces the model's chat template, if the engine was given one."`
	Ports
	CommonOptions

	Policy        string        `group:"Routing" default:"cost" enum:"cost, overlap, least-requests, round-robin" placeholder:"NAME" help:"One of ${enum}."`
	OverlapWeight float64       `group:"Routing" default:"1" placeholder:"X" help:"For the overlap policy: the weight of prefill against active tokens."`
	OverlapCredit float64       `group:"Routing" default:"1" placeholder:"X" help:"For the overlap policy: the tokens of prefill that each cached token takes off."`
	Temperature   float64       `group:"Routing" default:"0" placeholder:"X" help:"For the overlap policy: the softmax temperature."`
	Split         string        `group:"Routing" default:"auto" enum:"auto, always, never" placeholder:"WHEN" help:"When to split prefill from decode, among workers with roles: ${enum}."`
	QueueLength   int           `group:"Routing" default:"4096" placeholder:"N" help:"Requests that may wait for each model; 0 turns the queue off."`
	QueueWait     time.Duration `group:"Routing" default:"1m" placeholder:"TIME" help:"Longest wait in the queue."`
	ProbeInterval time.Duration `group:"Routing" default:"1s" placeholder:"TIME" help:"Time between health probes of a worker."`

	ResumeStreams   bool          `group:"Routing" default:"true" negatable:"" help:"Continue a stream on another worker if its own fails."`
	StreamKeepalive time.Duration `group:"Routing" placeholder:"TIME" help:"Send a comment this often while a stream waits for its first token. By default none."`

	CORSOrigin []string `group:"Clients" name:"cors-origin" placeholder:"ORIGIN" help:"Origin whose pages may call the client port, such as https://app.example.com, or * for any; repeatable."`
	PassRoute  []string `group:"Clients" placeholder:"PATH" help:"A further route of the engines to relay, routed by its model; repeatable. Their admin routes are refused."`

	NATSListen   string `group:"NATS" name:"nats-listen" placeholder:"ADDR" help:"Address at which agents reach the embedded NATS server. By default none."`
	InsecureNATS bool   `group:"NATS" name:"insecure-nats" help:"Allow --nats-listen off loopback without --nats-token-file."`

	Tenants       string `group:"Security" placeholder:"FILE" help:"YAML file of tenants, with their keys and permissions."`
	TenantHeader  string `group:"Security" placeholder:"NAME" help:"Header in which a trusted gateway names the tenant."`
	AdminTokens   string `group:"Security" placeholder:"FILE" help:"YAML file of tokens for the admin and gRPC ports."`
	InsecureAdmin bool   `group:"Security" help:"Allow --admin and --grpc off loopback without --admin-tokens."`
	TLSCert       string `group:"Security" name:"tls-cert" placeholder:"FILE" help:"Certificate that turns on TLS for every port."`
	TLSKey        string `group:"Security" name:"tls-key" placeholder:"FILE" help:"Key of --tls-cert."`

	LoraResolver       []string      `group:"Adapters" sep:"none" placeholder:"WHERE" help:"Folder, s3:// prefix or HTTP endpoint to ask for an unknown model name; repeatable, and tried in order."`
	LoraRefresh        time.Duration `group:"Adapters" default:"1m" placeholder:"TIME" help:"How often adapters' sources are checked, and new files of those that a resolver found are taken; a negative time means never."`
	LoraLoadTimeout    time.Duration `group:"Adapters" default:"2m" placeholder:"TIME" help:"How long a request waits for its adapter."`
	LoraForwardUnknown bool          `group:"Adapters" help:"Send unknown model names to the engines, which run their own resolver."`

	MaxBodyBytes      Bytes         `group:"Limits" default:"64MiB" placeholder:"SIZE" help:"Largest request body."`
	MaxBytesInFlight  Bytes         `group:"Limits" default:"1GiB" placeholder:"SIZE" help:"All request bodies on one port together. What else their requests hold gets as much again."`
	MaxReservations   int           `group:"Limits" default:"65536" placeholder:"N" help:"Requests and reservations open at once."`
	FirstByteTimeout  time.Duration `group:"Limits" default:"10m" placeholder:"TIME" help:"Time for a stream's first token."`
	ResponseTimeout   time.Duration `group:"Limits" default:"1h" placeholder:"TIME" help:"Time for a whole answer that is not streamed."`
	StreamIdleTimeout time.Duration `group:"Limits" default:"5m" placeholder:"TIME" help:"Longest silence of a worker within a stream."`
	SlowClientTimeout time.Duration `group:"Limits" default:"1m" placeholder:"TIME" help:"Longest that a client may go without sending or reading."`

	ReadyTimeout time.Duration `group:"Operations" default:"10s" placeholder:"TIME" help:"Longest wait at start to learn what the workers hold, before turning ready anyway."`
	DrainPause   time.Duration `group:"Operations" default:"3s" placeholder:"TIME" help:"On SIGTERM, how long to keep accepting after turning unready."`
	DrainTimeout time.Duration `group:"Operations" default:"1m" placeholder:"TIME" help:"After --drain-pause, how long open requests may take to finish."`
	RequestLog   string        `group:"Operations" placeholder:"FILE" help:"File to append a JSON line to for each request."`
	Record       string        `group:"Operations" placeholder:"FILE" help:"File to append a trace to, for kvrouter replay."`

	PickerOptions

	// Models come from the config file.
	Models      []router.ModelConfig `kong:"-"`
	emptyConfig bool
}

type limit struct {
	flag  string
	value float64
}

func requirePositive(limits ...limit) error {
	for _, l := range limits {
		if !(l.value > 0) {
			return fmt.Errorf("--%s must be above 0", l.flag)
		}
	}
	return nil
}

func (o *CommonOptions) check() error {
	return requirePositive(
		limit{"connect-timeout", o.ConnectTimeout.Seconds()}, limit{"lora-max-loaded", float64(o.LoraMaxLoaded)},
		limit{"lora-grace", o.LoraGrace.Seconds()}, limit{"lora-fetch-timeout", o.LoraFetchTimeout.Seconds()},
	)
}

func (o *ServeOptions) check() error {
	for _, l := range []limit{
		{"overlap-weight", o.OverlapWeight}, {"overlap-credit", o.OverlapCredit}, {"temperature", o.Temperature},
		{"queue-length", float64(o.QueueLength)},
		{"stream-keepalive", o.StreamKeepalive.Seconds()}, {"drain-pause", o.DrainPause.Seconds()}, {"drain-timeout", o.DrainTimeout.Seconds()},
	} {
		if !(l.value >= 0) || math.IsInf(l.value, 1) {
			return fmt.Errorf("--%s must be 0 or more", l.flag)
		}
	}
	switch {
	case o.NATS != "" && o.NATSListen != "":
		return errors.New("--nats and --nats-listen exclude each other: the first uses your NATS, the second opens the embedded one")
	case o.MaxBytesInFlight < o.MaxBodyBytes:
		return errors.New("--max-bytes-in-flight is below --max-body-bytes, so the largest body could never be served; raise it")
	}
	return errors.Join(o.CommonOptions.check(), requirePositive(
		limit{"queue-wait", o.QueueWait.Seconds()}, limit{"probe-interval", o.ProbeInterval.Seconds()},
		limit{"lora-load-timeout", o.LoraLoadTimeout.Seconds()}, limit{"max-reservations", float64(o.MaxReservations)},
		limit{"first-byte-timeout", o.FirstByteTimeout.Seconds()}, limit{"response-timeout", o.ResponseTimeout.Seconds()},
		limit{"stream-idle-timeout", o.StreamIdleTimeout.Seconds()}, limit{"slow-client-timeout", o.SlowClientTimeout.Seconds()},
		limit{"ready-timeout", o.ReadyTimeout.Seconds()},
	))
}

// betweenWorkers is a semicolon, or the comma or space before another URL. One variable must hold all workers.
var betweenWorkers = regexp.MustCompile(`;|[, ](https?://)`)

func (o *ServeOptions) workerSpecs() ([]worker.Spec, error) {
	var specs []worker.Spec
	taken := map[string]bool{}
	for text := range strings.Lines(betweenWorkers.ReplaceAllString(strings.Join(o.Worker, "\n"), "\n$1")) {
		text = strings.Trim(text, ", \r\n")
		if text == "" {
			continue
		}
		spec, err := worker.ParseSpec(text)
		if err != nil {
			return nil, fmt.Errorf("--worker: %w", err)
		}
		id := spec.ID(spec.URL)
		if taken[id] {
			return nil, fmt.Errorf("--worker: two workers have the id %q; give each its own name=, or drop one", id)
		}
		specs, taken[id] = append(specs, spec), true
	}
	return specs, nil
}
