package rpc

import (
	"context"
	"slices"
	"strings"

	"github.com/kvrouter/kvrouter/internal/apierror"
	"github.com/kvrouter/kvrouter/internal/lora"
)

// inspectAdapter reads the files at uri as a version of a name.
func (s *adapterCalls) inspectAdapter(ctx context.Context, name, uri, baseModel string) (lora.Version, error) {
	if err := s.Router.CheckAdapter(ctx, name, baseModel); err != nil {
		return lora.Version{}, err
	}
	version, err := s.Sources.Inspect(ctx, name, uri, baseModel)
	if err != nil {
		return lora.Version{}, err
	}
	if s.Router.LacksBase(version.BaseModel) {
		return lora.Version{}, apierror.Invalid("base_model",
			"adapter_config.json names the model %q, which no worker serves; say which to use with base_model", version.BaseModel)
	}
	return version, nil
}

// rollBackAdapter makes an earlier version current: the one whose digest starts
// with digest, or else the last one that is not current.
func (s *adapterCalls) rollBackAdapter(ctx context.Context, name, digest string) (lora.Version, error) {
	history, err := s.Catalog.History(ctx, name)
	if err != nil {
		return lora.Version{}, err
	}
	current, _ := s.Catalog.Lookup(name)
	history = slices.DeleteFunc(slices.Clone(history), func(v lora.Version) bool {
		return !strings.HasPrefix(v.Digest, digest) || (digest == "" && v.Digest == current.Digest)
	})
	switch {
	case len(history) == 0 && digest == "":
		return lora.Version{}, apierror.New(apierror.NotFound, "version_not_found", "adapter %q has no earlier version", name)
	case len(history) == 0:
		return lora.Version{}, apierror.New(apierror.NotFound, "version_not_found", "adapter %q has no version %.64q", name, digest)
	case digest != "" && slices.ContainsFunc(history, func(v lora.Version) bool { return v.Digest != history[0].Digest }):
		return lora.Version{}, apierror.Invalid("digest", "several versions of %q start with %q; give more of the digest", name, digest)
	}
	return s.makeCurrent(ctx, history[0])
}

// makeCurrent returns only once a worker has loaded the version, and until then the one before keeps serving.
func (s *adapterCalls) makeCurrent(ctx context.Context, version lora.Version) (_ lora.Version, err error) {
	if version.BaseModel, err = s.Gate.LoadAdapter(ctx, version); err != nil {
		return lora.Version{}, err
	}
	return version, s.Catalog.Commit(ctx, version)
}

func (s *adapterCalls) makeCanary(ctx context.Context, version lora.Version, percent float64) (err error) {
	if err := s.Canaries.Check(version); err != nil {
		return err
	}
	if version.BaseModel, err = s.Gate.LoadAdapter(ctx, version); err != nil {
		return err
	}
	return s.Canaries.Start(ctx, version, percent)
}
