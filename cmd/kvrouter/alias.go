package main

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	pb "github.com/kvrouter/kvrouter/api/kvrouter/v1"
	"github.com/kvrouter/kvrouter/internal/lora"
)

const aliasesPath = "/v1/aliases"

type aliasCommand struct {
	Flags  adminFlags         `embed:""`
	List   aliasListCommand   `cmd:"" default:"1" help:"List the aliases, with each target's errors and latency."`
	Set    aliasSetCommand    `cmd:"" help:"Make an alias, or replace its targets."`
	Remove aliasRemoveCommand `cmd:"" help:"Remove an alias."`
}

type aliasListCommand struct{}

// Run prints every alias.
func (aliasListCommand) Run(ctx context.Context, parent *aliasCommand) error {
	var reply pb.ListAliasesResponse
	if err := parent.Flags.call(ctx, http.MethodGet, aliasesPath, nil, &reply); err != nil {
		return err
	}
	return parent.Flags.print(&reply, func(t *table) {
		if len(reply.Aliases) == 0 {
			t.line("No alias is set. Make one with kvrouter alias set NAME MODEL=WEIGHT.")
			return
		}
		t.row(append([]any{"ALIAS", "TARGET", "SHARE"}, totalsHeadings...)...)
		for _, alias := range reply.Aliases {
			for _, target := range alias.Targets {
				totalsRow(t, target.Totals, alias.Name, target.Model, shareOf(alias, target))
			}
		}
	})
}

func shareOf(alias *pb.Alias, target *pb.AliasTarget) string {
	total := 0.0
	for _, each := range alias.Targets {
		total += each.Weight
	}
	share := fmt.Sprintf("%.4g%%", 100*target.Weight/total)
	if !target.Served {
		share += " (not served)"
	}
	return share
}

type aliasSetCommand struct {
	Name    string   `arg:"" help:"What requests will give as their model."`
	Targets []string `arg:"" sep:"none" help:"Base models or adapters, each as MODEL=WEIGHT. A lone one needs no weight."`
}

// Run sets the alias.
func (c *aliasSetCommand) Run(ctx context.Context, parent *aliasCommand) error {
	request := &pb.SetAliasRequest{Name: c.Name}
	for _, text := range c.Targets {
		at := strings.LastIndex(text, "=") // a name may hold one too
		weight, err := strconv.ParseFloat(text[at+1:], 64)
		switch {
		case at < 0 && len(c.Targets) == 1:
			request.Targets = append(request.Targets, &pb.AliasTarget{Model: text, Weight: 1})
		case at < 0 || err != nil:
			return fmt.Errorf("the target %q must be MODEL=WEIGHT, where the weight is a number", text)
		default:
			request.Targets = append(request.Targets, &pb.AliasTarget{Model: text[:at], Weight: weight})
		}
	}
	var reply pb.SetAliasResponse
	if err := parent.Flags.call(ctx, http.MethodPost, aliasesPath, request, &reply); err != nil {
		return err
	}
	return parent.Flags.print(&reply, func(t *table) {
		for _, target := range reply.Alias.GetTargets() {
			t.line("%s sends %s of its new conversations to %s.", c.Name, shareOf(reply.Alias, target), target.Model)
		}
	})
}

type aliasRemoveCommand struct {
	Name string `arg:"" help:"The alias."`
}

// Run removes the alias.
func (c *aliasRemoveCommand) Run(ctx context.Context, parent *aliasCommand) error {
	if err := lora.CheckName(c.Name); err != nil {
		return err
	}
	var reply pb.RemoveAliasResponse
	if err := parent.Flags.call(ctx, http.MethodDelete, aliasesPath+"/"+url.PathEscape(c.Name), nil, &reply); err != nil {
		return err
	}
	return parent.Flags.print(&reply, func(t *table) { t.line("%s is removed.", c.Name) })
}
