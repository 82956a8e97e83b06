package app

import (
	"errors"
	"reflect"

	"github.com/alecthomas/kong"
	"go.uber.org/zap"
)

// Reload reopens the logs, and takes the workers and models from what parse returns. If anything
// is wrong with those, all the old ones stay. Call it from one goroutine.
func (r *Router) Reload(parse func() (ServeOptions, error)) {
	var failures []error
	for _, file := range r.logFiles {
		failures = append(failures, file.reopen())
	}
	options, err := parse()
	if err == nil {
		err = r.adopt(&options)
	}
	err = errors.Join(append(failures, err)...)
	r.reloads.Note(err)
	if err != nil {
		r.log.Error("the reload failed; what could not be replaced stays in force", zap.Error(err))
		return
	}
	r.log.Info("reloaded the workers and models, and reopened the logs")
}

func (r *Router) adopt(options *ServeOptions) error {
	options.warnOfConfig(r.log)
	specs, err := options.workerSpecs()
	if err != nil {
		return err
	}
	if err := options.check(); err != nil {
		return err
	}
	// A file that is being written, or whose writer failed, is often empty.
	if len(specs) == 0 && options.emptyConfig {
		return errors.New("--config " + options.Config + " is empty; to remove every worker, write \"workers: []\"")
	}
	unapplied := changedFlags(&r.given, options)
	options.Model = r.given.Model // the running agents have it
	models, err := options.modelConfigs()
	if err != nil {
		return err
	}
	warnOfEmptyTemplates(models, r.log)
	r.Core.Members.SetModels(models)
	r.Discovery.SetWorkers(specs)
	if len(unapplied) > 0 {
		r.log.Warn("these settings have changed, and need a restart", zap.Strings("settings", unapplied))
	}
	return nil
}

// changedFlags names the flags that differ, apart from those that a reload takes.
func changedFlags(old, next *ServeOptions) (names []string) {
	before, after := kong.Must(old).Model.Flags, kong.Must(next).Model.Flags
	for i, flag := range before {
		taken := flag.Name == "worker" || flag.Name == "tokenizer" || flag.Name == "chat-template"
		if !taken && !reflect.DeepEqual(flag.Target.Interface(), after[i].Target.Interface()) {
			names = append(names, flag.Name)
		}
	}
	return names
}
